"""A small detector in the manner of YOLO, with random weights, that returns its final boxes."""

from itertools import pairwise
from typing import Any

import torch

CLASSES, STRIDE = 20, 16
LEAST_SCORE, MOST_OVERLAP, MOST_BOXES = 0.6, 0.45, 100
FAR = 4096  # moves each class's boxes clear of the others', so that one suppression serves all


class Suppression(torch.autograd.Function):
    """Is exported as ONNX's operator. Tracing needs only the form of its result."""

    @staticmethod
    def forward(_: Any, *operands: torch.Tensor) -> torch.Tensor:
        return torch.zeros((1, 3), dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *operands: torch.Value) -> torch.Value:
        return graph.op("NonMaxSuppression", *operands)


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[torch.nn.Module] = []
        for before, after in pairwise((3, 16, 32, 64, 128)):
            layers += torch.nn.Conv2d(before, after, 3, 2, 1), torch.nn.SiLU()
            layers += torch.nn.Conv2d(after, after, 3, 1, 1), torch.nn.SiLU()
        self.layers = torch.nn.Sequential(*layers, torch.nn.Conv2d(128, 4 + CLASSES, 1))
        for layer in self.layers[::2]:
            torch.nn.init.kaiming_normal_(layer.weight)  # so that the scores differ

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """A row for each box of the one image: its corners, its score and its class."""
        cells = self.layers(pixel_values)[0].sigmoid()
        grid = torch.meshgrid(*map(torch.arange, cells.shape[1:]), indexing="ij")
        centres, halves = (cells[:2] + torch.stack(grid)) * STRIDE, cells[2:4] * 4 * STRIDE
        boxes = torch.cat([centres - halves, centres + halves]).flatten(1).T
        scores, classes = cells[4:].flatten(1).max(0)
        likely = scores > LEAST_SCORE
        boxes, scores, classes = boxes[likely], scores[likely, None], classes[likely, None].float()
        limits = torch.tensor([MOST_BOXES]), torch.tensor([MOST_OVERLAP])
        kept = Suppression.apply((boxes + classes * FAR)[None], scores.T[None], *limits)[:, 2]
        return torch.cat([boxes, scores, classes], 1)[kept]
