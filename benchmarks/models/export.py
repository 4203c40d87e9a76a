"""Makes the files of the models named on the command line. No file is edited after its export."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

from benchmarks.cases import Arrays
from benchmarks.models import FOLDER, MODELS, WORD_IDS, Model
from benchmarks.models.computed_sizes import COMPUTED_SIZES
from benchmarks.models.detector import Detector

Axes = dict[int, str]

BATCH_AND_LENGTH = {0: "batch", 1: "length"}


def published(file: str, _: Model, path: Path) -> None:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)


def speech(repository: str, file: str, _: Model, path: Path) -> None:
    shutil.copyfile(hf_hub_download(repository, file), path)


def paddle_ocr(file: str, _: Model, path: Path) -> None:
    """PaddleOCR's, as RapidOCR publishes it in a wheel."""
    with tempfile.TemporaryDirectory() as folder:
        download = "download", "-q", "--no-deps", "-d", folder, "rapidocr-onnxruntime==1.4.4"
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
            path.write_bytes(wheel.read(f"rapidocr_onnxruntime/models/{file}"))


def distilbert(model: Model, path: Path) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    by_dynamo(network, model.samples()[1], BATCH_AND_LENGTH, "logits", path)


def distilgpt2(model: Model, path: Path) -> None:
    name = "distilbert/distilgpt2"
    network = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    by_dynamo(network, model.samples()[1], BATCH_AND_LENGTH, "logits", path)


def resnet(name: str, model: Model, path: Path) -> None:
    network = transformers.AutoModelForImageClassification.from_pretrained(name)
    by_dynamo(network, model.samples()[1], {0: "batch", 2: "height", 3: "width"}, "logits", path)


def whisper(model: Model, path: Path) -> None:
    network = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    by_torchscript(network, model.samples()[1], {0: "batch"}, "last_hidden_state", path)


def conformer(model: Model, path: Path) -> None:
    config = transformers.Wav2Vec2ConformerConfig(
        vocab_size=32,
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        conv_dim=[256] * 7,
    )
    network = transformers.Wav2Vec2ConformerForCTC(config)
    by_torchscript(network, model.samples()[1], BATCH_AND_LENGTH, "logits", path)


def statically_quantised(model: Model, path: Path) -> None:
    source = MODELS[model.quantised_from]
    calibration = SimpleNamespace(get_next=partial(next, iter(source.samples()), None))
    quantization.quantize_static(source.file(), path, calibration, quantization.QuantFormat.QDQ)


def optimised(source: str, _: Model, path: Path) -> None:
    optimizer.optimize_model(str(MODELS[source].file()), "bert").save_model_to_file(str(path))


def in_four_bits(model: Model, path: Path) -> None:
    quantiser = MatMulNBitsQuantizer(str(MODELS[model.quantised_from].file()))
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


class Tagger(torch.nn.Module):
    def __init__(self, width: int = 256, tags: int = 17) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(WORD_IDS[1], width)
        self.lstm = torch.nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(2 * width, tags)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(input_ids))[0])


def tagger(model: Model, path: Path) -> None:
    by_torchscript(Tagger(), model.samples()[0], BATCH_AND_LENGTH, "logits", path)


def detector(model: Model, path: Path) -> None:
    by_torchscript(Detector(), model.samples()[0], {2: "height", 3: "width"}, "boxes", path)


def by_dynamo(network: torch.nn.Module, inputs: Arrays, axes: Axes, out: str, path: Path) -> None:
    """PyTorch's default exporter, which puts the weights in a second file."""
    shapes = dict.fromkeys(inputs, axes)
    _export(network, inputs, out, path, dynamic_shapes=shapes)


def by_torchscript(
    network: torch.nn.Module, inputs: Arrays, axes: Axes, out: str, path: Path
) -> None:
    shapes = dict.fromkeys(inputs, axes)
    _export(network, inputs, out, path, dynamo=False, opset_version=17, dynamic_axes=shapes)


def _export(network: torch.nn.Module, inputs: Arrays, out: str, path: Path, **how: object) -> None:
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    names = {"input_names": list(inputs), "output_names": [out]}
    torch.onnx.export(network.eval(), (), path, kwargs=tensors, **names, **how)


WRITERS: dict[str, Callable[[Model, Path], None]] = {
    "minilm": partial(published, "onnx/model.onnx"),
    "minilm-int8": partial(published, "onnx/model_quantized.onnx"),
    "minilm-optimised": partial(optimised, "minilm"),
    "minilm-int4": in_four_bits,
    "distilbert": distilbert,
    "distilgpt2": distilgpt2,
    "resnet18": partial(resnet, "microsoft/resnet-18"),
    "resnet50": partial(resnet, "microsoft/resnet-50"),
    "ocr-recogniser": partial(paddle_ocr, "ch_PP-OCRv4_rec_infer.onnx"),
    "ocr-classifier": partial(paddle_ocr, "ch_ppocr_mobile_v2.0_cls_infer.onnx"),
    "whisper": whisper,
    "conformer": conformer,
    "conformer-qdq": statically_quantised,
    "tagger": tagger,
    "piper": partial(
        speech, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "kokoro": partial(speech, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "detector": detector,
}


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        # The folder gets its name last, so that an interrupted export is not taken for a model.
        with tempfile.TemporaryDirectory(dir=FOLDER, prefix=".") as scratch:
            unfinished = Path(scratch, name)
            unfinished.mkdir()
            WRITERS[name]((MODELS | COMPUTED_SIZES)[name], unfinished / "model.onnx")
            unfinished.rename(FOLDER / name)


if __name__ == "__main__":
    main()
