import openai
import pytest

import decoders
import text_models
from harness import serve
from text_models import write

KEY = "a-key"


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    text_models.encoder(root / "bare")
    text_models.encoder(root / "ranker", "logits")
    raw = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    raw["max_position_embeddings"] = text_models.LONGEST
    write(text_models.encoder(root / "raw-ranker", "logits"), "config.json", raw)
    text_models.encoder(root / "whole", "sentence_embedding")
    text_models.pooled(root / "mean")
    text_models.pooled(root / "max", "max_tokens")
    write(
        text_models.encoder(root / "last"), "1_Pooling/config.json", {"pooling_mode": "lasttoken"}
    )
    write(text_models.pooled(root / "cls"), "model.json", {"format_version": 2, "pooling": "cls"})
    write(text_models.pooled(root / "dense"), "modules.json", [{"type": "models.Dense"}])
    (text_models.pooled(root / "damaged") / "tokenizer.json").write_text("{")
    text_models.chatting(root / "chat", longest=128)
    translator = text_models.chatting(root / "translator", decoders.encoder_decoder)
    (translator / "chat_template.jinja").unlink()
    decoders.llama(root / "ids")
    text_models.without_padding(root / "parts")
    return root


@pytest.fixture(scope="session")
def texts(folders):
    with serve("--models", folders, "--api-key", KEY) as server:
        yield server
        assert '"status": 500' not in server.log()


@pytest.fixture(scope="session")
def client(texts):
    with openai.OpenAI(base_url=f"{texts.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client
