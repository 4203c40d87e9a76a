"""The text routes on published models, against sentence-transformers and transformers."""

import re
from pathlib import Path

import numpy as np
import openai
import pytest
import sentence_transformers
import transformers
from benchmarks.models.generating import CROSS_ENCODER, SMOLLM2, T5, folder
from numpy.testing import assert_allclose

from harness import serve

pytestmark = [
    pytest.mark.timeout(900),  # a first run exports the models
    pytest.mark.filterwarnings("ignore:deprecated"),  # as the client calls completions
]

TEXTS = [
    "Paris is the capital of France.",
    "Cats sleep a lot",
    "",
    "  Übergrößen, 東京 and 😀 [SEP] too.\n",
    "The river rises in the northern hills and flows south to the sea. " * 12,
]
TOO_LONG = "Salmon swim upstream to lay their eggs, year after year. " * 80
PAGE = (Path(__file__).parents[2] / "docs/text.md").read_text()


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def run_snippet(index, server, **names):
    code = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[index]
    exec(code.replace("http://127.0.0.1:8000", server.url), names)


def test_embeddings_from_the_hub_are_those_of_sentence_transformers(capsys):
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    model.max_seq_length = 512  # as the exported repository has it
    with serve("--models", "hf://Xenova/all-MiniLM-L6-v2", "--pooling", "mean") as server:
        reply = client_of(server).embeddings.create(
            model="all-MiniLM-L6-v2", input=[*TEXTS, TOO_LONG], extra_body={"truncate": True}
        )
        run_snippet(0, server)
    assert_allclose([x.embedding for x in reply.data], model.encode([*TEXTS, TOO_LONG]), atol=1e-5)
    assert capsys.readouterr().out.endswith("384\n")


def test_scores_are_those_of_sentence_transformers():
    query, documents = "Where do fish lay eggs?", [*filter(None, TEXTS), TOO_LONG]
    wanted = sentence_transformers.CrossEncoder(CROSS_ENCODER).rank(query, documents)
    body = {"model": "ms-marco", "query": query, "documents": documents, "truncate": True}
    with serve("--models", folder("ms-marco")) as server:
        results = client_of(server).post("/rerank", body=body, cast_to=object)["results"]
    assert [each["index"] for each in results] == [each["corpus_id"] for each in wanted]
    scores = [each["relevance_score"] for each in results]
    assert_allclose(scores, np.array([each["score"] for each in wanted]), atol=1e-4)


def test_chats_and_completions_are_those_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")

    def continued(inputs):
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, length:]
        return tokenizer.decode(tokens, skip_special_tokens=True), length

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
    answer, length = continued(tokenizer.apply_chat_template(messages, **options))
    prompt = "東京 😀 東京 😀 東京 😀 東京"
    continuation, _ = continued(tokenizer(prompt, return_tensors="pt"))
    assert "😀" in continuation and "capital of" in answer

    greedy = {"model": "smollm2", "temperature": 0, "max_tokens": 16}
    with serve("--models", folder("smollm2")) as server:
        client = client_of(server)
        reply = client.chat.completions.create(messages=messages, **greedy)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (answer, length)
        chunks = client.chat.completions.create(
            messages=messages, stop="tal o", stream=True, **greedy
        )
        said = "".join(each.choices[0].delta.content or "" for each in chunks)
        assert said == answer[: answer.index("tal o")]
        chunks = client.completions.create(prompt=prompt, stream=True, **greedy)
        assert "".join(each.choices[0].text for each in chunks) == continuation


def test_t5_completes_as_in_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    prompt = "translate English to German: The house is wonderful, isn't it?"
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16)[0]
    with serve("--models", folder("t5-small")) as server:
        reply = client_of(server).completions.create(model="t5-small", prompt=prompt, temperature=0)
    assert reply.choices[0].text == tokenizer.decode(tokens, skip_special_tokens=True)
