"""Writes what a user of a release would have stored. Run it once, with that release's Python:

python tests/compatibility/write_stored.py tests/compatibility/data/RELEASE
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import serve
from kernelserve_client import Client, Program
from runtime.support import add_in_place, ok
from served_models import encoder, save

DTYPES = ["float32", bfloat16, "float16", "float64", "int8", "uint8", "int32", "int64", "bool"]
START = np.arange(6, dtype=np.float32).reshape(2, 3)
VARIABLES = {np.dtype(each).name: START.astype(each) for each in DTYPES} | {
    "__metadata__": np.array(2**53 + 1),
    "empty": np.zeros((0, 3), np.float32),
}
GRADIENTS = [START - 2.5, 1 - START, START / 4]
HEAD = np.arange(16, dtype=np.float32).reshape(8, 2) % 3


def add_once(server):
    return ok(add_in_place(server, {"ref": "sum"}, START, {"Idempotency-Key": "once"}))


def write_checkpoint(folder, adam_steps):
    with serve("--data-dir", folder) as server, Client(server.url) as ks:
        for name, value in (VARIABLES | {"sum": START}).items():
            ks.variable(name, value)
        add_once(server)
        trained = ks.variable("trained", START)
        for gradient in GRADIENTS[:adam_steps]:
            ks.adam(trained, gradient, learning_rate=0.1)
    (folder / ".lock").unlink()


def write_model(folder):
    """A program that holds another, and an ONNX model with external data and an option."""
    with serve() as server, Client(server.url) as ks, tempfile.TemporaryDirectory() as scratch:
        path = save(encoder(), Path(scratch, "model.onnx"), external="weights/data")
        head, p = Program(), Program()
        head.output(y=head.matmul(head.input("x", "float32", ["n", 8]), HEAD))
        ids = p.input("ids", "int64", ["batch", "seq"])
        hidden = p.run_model(ks.load(path, precision="bfloat16"), {"ids": ids}).hidden
        p.output(scores=p.run_model(ks.load(head), {"x": p.reduce_sum(hidden, axis=1)}).y)
        p.save(folder, warmup=[{"batch": 2, "seq": 3}])


if __name__ == "__main__":
    root = Path(sys.argv[1])
    write_checkpoint(root / "checkpoint_v2", adam_steps=0)
    write_checkpoint(root / "checkpoint_v3", adam_steps=2)
    write_model(root / "models_v2/ranker")
