"""Exports ResNet-50 from PyTorch, and names what is in each picture in one request.

python examples/image_classifier.py [a picture of your own ...]
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import check, command_line, connect
from PIL import Image, ImageDraw, ImageOps
from transformers import AutoModelForImageClassification

from kernelserve_client import Model, Program

REPOSITORY = "microsoft/resnet-50"
SIDE = 224
# Of ImageNet's red, green and blue, which the model was trained on.
MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = 255 * np.array([0.229, 0.224, 0.225], np.float32)
GUESSES = 3
TOLERANCE = 1e-4
SAMPLE = "a drawing of a clock"


def export(network: torch.nn.Module, path: Path) -> None:
    pixels, free = torch.zeros(2, 3, SIDE, SIDE), [{0: "batch"}]
    torch.onnx.export(
        network, (pixels,), path, output_names=["logits"], dynamic_shapes=free, verbose=False
    )


def from_pixels_to_guesses(classifier: Model) -> Program:
    """Pictures travel as bytes, a quarter of their size in float32, and only guesses return."""
    p = Program()
    pictures = p.input("pictures", "uint8", ["batch", SIDE, SIDE, 3])
    pixels = p.transpose(p.divide(p.subtract(pictures, MEAN), DEVIATION), axes=[0, 3, 1, 2])
    logits = p.run_model(classifier, {"pixel_values": pixels}).logits
    best = p.top_k(p.softmax(logits), k=GUESSES)
    p.output(probabilities=best.values, classes=best.indices)
    return p


@torch.no_grad()
def guess_with_pytorch(network: torch.nn.Module, pictures: np.ndarray) -> np.ndarray:
    pixels = torch.from_numpy((pictures - MEAN) / DEVIATION).permute(0, 3, 1, 2)
    return network(pixels).logits.softmax(-1).topk(GUESSES).values.numpy()


def read(path: str) -> Image.Image:
    """The middle square of a picture, upright."""
    try:
        with Image.open(path) as picture:
            return ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (SIDE, SIDE))
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error}")


def draw_clock() -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "tan")
    pen, middle = ImageDraw.Draw(picture), (SIDE / 2, SIDE / 2)

    def towards(hour: float, reach: int) -> tuple[float, float]:
        angle = hour * math.tau / 12
        return SIDE / 2 + reach * math.sin(angle), SIDE / 2 - reach * math.cos(angle)

    pen.circle(middle, 100, "white", "black", width=6)
    for hour in range(1, 13):
        pen.text(towards(hour, 78), str(hour), "black", anchor="mm", font_size=20)
    pen.line([towards(10.2, 45), middle, towards(2, 65)], "black", width=5)
    return picture


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("pictures", nargs="*", help="more pictures to classify")
    arguments = parser.parse_args()
    named = {SAMPLE: draw_clock()} | {path: read(path) for path in arguments.pictures}
    pictures = np.stack(list(named.values()))

    network = AutoModelForImageClassification.from_pretrained(REPOSITORY)
    with tempfile.TemporaryDirectory() as folder, connect(arguments.url) as ks:
        export(network, Path(folder, "resnet.onnx"))
        classifier = ks.load(Path(folder, "resnet.onnx"))
        result = ks.run(from_pixels_to_guesses(classifier), {"pictures": pictures})

    labels = network.config.id2label
    for name, probabilities, classes in zip(
        named, result.probabilities, result.classes, strict=True
    ):
        print(name)
        for probability, index in zip(probabilities, classes, strict=True):
            print(f"  {probability:4.0%}  {labels[index]}")
    print()

    error = np.abs(result.probabilities - guess_with_pytorch(network, pictures)).max()
    check(f"the probabilities match PyTorch within {TOLERANCE} ({error:.1e})", error < TOLERANCE)
    check("the drawing is seen as a clock", "clock" in labels[result.classes[0, 0]])


if __name__ == "__main__":
    main()
