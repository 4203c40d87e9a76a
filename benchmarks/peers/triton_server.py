"""Becomes the tritonserver in nvidia-pytriton. Arguments: the folder of models, threads, port.

The wheel has only the Python backend. The models run inside that backend's own stub, which is
quicker than PyTriton's usual proxy to a further process.
"""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from benchmarks import LOOPBACK
from benchmarks.peers.onnxruntime import SERVER_THREADING, open_session

PACKAGES = Path(sysconfig.get_path("purelib"))
TRITON = PACKAGES / "pytriton" / "tritonserver"
SHARED_MEMORY_BYTES = 32 << 20  # holds the largest input and output without growing


def add_model(repository: Path, model: Path, threads: str, threading: str) -> None:
    session = open_session(model, 1, "sleeping")
    config = ['backend: "python"', "max_batch_size: 0", "instance_group { kind: KIND_CPU }"]
    for field, tensors in ("input", session.get_inputs()), ("output", session.get_outputs()):
        config += [
            f'{field} {{ name: "{tensor.name}" data_type: TYPE_FP32 dims: {tensor.shape} }}'
            for tensor in tensors
        ]
    folder = repository / f"{model.stem}-{threading}"
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text("\n".join(config))
    (folder / "session.json").write_text(json.dumps([str(model), int(threads), threading]))
    shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "1" / "model.py")


def main(folder: str, threads: str, port: str) -> None:
    repository, backends = Path(folder, "triton", "models"), Path(folder, "triton", "backends")
    for model in Path(folder).glob("*.onnx"):
        for threading in SERVER_THREADING:
            add_model(repository, model, threads, threading)
    shutil.copytree(TRITON / "backends", backends)
    stubs = TRITON / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", backends / "python")

    # The stub embeds this interpreter's libpython, and finds the virtual environment on PATH.
    os.environ.update(
        LD_LIBRARY_PATH=f"{PACKAGES / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}",
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    )
    server = TRITON / "bin" / "tritonserver"
    flags = [
        f"--model-repository={repository}",
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-default-byte-size={SHARED_MEMORY_BYTES}",
        "--disable-auto-complete-config",
        f"--http-address={LOOPBACK}",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
        "--log-info=false",
    ]
    os.execv(server, [server, *flags])


if __name__ == "__main__":
    main(*sys.argv[1:])
