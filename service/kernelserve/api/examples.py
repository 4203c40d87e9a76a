"""Bodies that run, for the OpenAPI document."""

from kernelserve.formats.program import read_program

TENSOR = {"dtype": "float32", "shape": [2, 2], "data": [1, 2, 3, 4]}
_SPEC = {"dtype": "float32", "shape": [8, 64]}
PROGRAM = {
    "inputs": {"x": [[1, -2]], "w": TENSOR},
    "steps": [
        {"op": "matmul", "inputs": {"x": "x", "y": "w"}, "outputs": {"out": "h"}},
        {"op": "softmax", "inputs": {"x": "h"}, "outputs": {"out": "p"}},
    ],
    "outputs": ["p"],
}
PROGRAM_NAME = read_program(PROGRAM).content_name()
WARMUP = {"plans": [{"op": "add", "inputs": {"x": _SPEC, "y": _SPEC}}]}
INFER = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}],
    "parameters": {"axis": 0},
}
