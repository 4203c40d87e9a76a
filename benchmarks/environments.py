"""A virtual environment for each peer, installed from PyPI when it is first needed."""

import subprocess
import sys
import venv
from pathlib import Path

from benchmarks import BUILD

ONNXRUNTIME = "onnxruntime==1.32.0"

# What follows `pip install`.
REQUIREMENTS = {
    "onnxruntime": [ONNXRUNTIME, "onnx", "sympy", "huggingface-hub"],
    # OpenVINO's one other dependency is its telemetry, which stays off when it is absent.
    "openvino": ["--no-deps", "openvino==2026.5.1", "numpy", "packaging"],
    "pytorch": ["torch==2.13.0", "numpy"],
    "triton": [ONNXRUNTIME, "nvidia-pytriton==0.7.0"],
    "mosec": [ONNXRUNTIME, "mosec==0.9.8", "msgpack"],
    "fastapi": [ONNXRUNTIME, "fastapi", "uvicorn", "uvloop", "httptools", "msgpack"],
    "chart": ["matplotlib"],
}


def python(name: str) -> Path:
    """The environment's interpreter. An unfinished or outdated environment is made again."""
    folder = BUILD / "environments" / name
    interpreter = folder / "bin" / "python"
    receipt = folder / "installed.txt"
    wanted = "\n".join([sys.version, *REQUIREMENTS[name]])
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"Installing {name} into {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", interpreter, "install", "-qq"]
        subprocess.run([*pip, *REQUIREMENTS[name]], check=True)
        receipt.write_text(wanted)
    return interpreter
