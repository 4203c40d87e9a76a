"""Short ways to say what the runtime's tests say again and again."""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from harness import PATIENCE

DATA = Path(__file__).parent / "data"


def integers(*shape, seed=0, dtype=np.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def spec(*shape, dtype="float32"):
    return {"dtype": dtype, "shape": shape}


def sparse(rows, values, height):
    return {"rows": np.array(rows, np.int64), "values": values, "height": height}


def step(op, out=None, attrs=None, **inputs):
    outputs = {"out": out} if isinstance(out, str) else out or {}
    return {"op": op, "inputs": inputs, "attrs": attrs or {}, "outputs": outputs}


def ok(reply):
    assert reply.status == 200, reply.body
    return reply.body


def refused(reply, status, code=None):
    """The error object of a reply that must be this refusal."""
    assert reply.status == status, reply.body
    assert code in (None, reply.body["error"]["code"]), reply.body
    return reply.body["error"]


def post(server, op, inputs, attrs=None, headers=None):
    return server.request("POST", f"/v1/ops/{op}", {"inputs": inputs, "attrs": attrs}, headers)


def run(server, inputs, steps, outputs=(), signature=None, headers=None):
    body = {"inputs": inputs, "steps": steps, "outputs": outputs, "signature": signature}
    return server.request("POST", "/v1/run", body, headers)


def out(server, op, inputs, attrs=None):
    return server.call(op, inputs, attrs)["outputs"]["out"]


def warmth(body):
    """Whether a reply's plan was a "hit" or a "miss"."""
    (state,) = {kernel["cache"] for kernel in body["kernels"]}
    return state


def cache(server):
    return ok(server.request("GET", "/v1/cache"))


def constant_name(array):
    prefix = f"{array.dtype.name}:{','.join(map(str, array.shape))}:"
    return "sha256:" + hashlib.sha256(prefix.encode() + array.tobytes()).hexdigest()


def constant(server, array):
    return {"ref": ok(server.request("POST", "/v1/tensors", array))["name"]}


def variable(server, name, array):
    ok(server.request("PUT", f"/v1/tensors/{name}", array))
    return {"ref": name}


def read(server, ref):
    return ok(server.request("GET", f"/v1/tensors/{ref['ref']}"))


def residents(server):
    return {each["name"]: each for each in ok(server.request("GET", "/v1/tensors"))["tensors"]}


def stamp(server, ref):
    described = residents(server)[ref["ref"]]
    return {"epoch": described["epoch"], "version": described["version"]}


def add_in_place(server, ref, x, headers=None):
    return post(server, "axpy", {"x": x, "y": ref}, {"in_place": True}, headers)


def peak_memory(server):
    return memory(server, "VmHWM")


def memory(server, field="VmRSS"):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024


def failed_start(*flags):
    """What a server says when it must refuse to start with these flags."""
    command = [sys.executable, "-m", "kernelserve", "serve", "--port", "0", *flags]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    said = finished.stdout + finished.stderr
    assert finished.returncode > 0, said
    assert "Traceback" not in said, said
    return said


def infer(server, name, outputs=None, profile=None, **inputs):
    body = {"inputs": inputs, "outputs": outputs, "profile": profile}
    return server.request("POST", f"/v1/models/{name}", body)


def upload_file(server, model, content_type="application/octet-stream", query=""):
    data = model if isinstance(model, bytes) else model.SerializeToString()
    return server.request("POST", f"/v1/models{query}", data, {"Content-Type": content_type})
