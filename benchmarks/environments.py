"""A virtual environment for each peer and baseline, installed when it is first needed."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Callable
from pathlib import Path

from benchmarks import BUILD, ROOT

ONNXRUNTIME = "onnxruntime==1.32.0"

# What follows `pip install`.
REQUIREMENTS = {
    "onnxruntime": [ONNXRUNTIME, "onnx", "sympy"],
    # OpenVINO's one other dependency is its telemetry, which stays off when it is absent.
    "openvino": ["--no-deps", "openvino==2026.5.1", "numpy", "packaging"],
    "pytorch": ["torch==2.13.0", "numpy"],
    "triton": [ONNXRUNTIME, "nvidia-pytriton==0.7.0"],
    "mosec": [ONNXRUNTIME, "mosec==0.9.8", "msgpack"],
    "fastapi": [ONNXRUNTIME, "fastapi", "uvicorn", "uvloop", "httptools", "msgpack"],
    "chart": ["matplotlib"],
    "optimum": ["optimum-onnx==0.1.0"],
    "genai": ["onnxruntime-genai==0.18.0", "onnx-ir"],
    "llama": ["llama-cpp-python==0.3.38", "gguf"],  # compiled for this CPU
    "openvino-genai": ["openvino-genai==2026.4.1.0", "optimum-intel[nncf]"],
}
# These also see the project's own packages, such as PyTorch, wherever they have no other version.
EXTENDING = {"optimum", "genai", "llama", "openvino-genai"}


def python(name: str) -> Path:
    """The interpreter of a peer's environment."""

    def install(pip: list[object]) -> None:
        _run(*pip, "install", "-qq", *REQUIREMENTS[name])
        _run(*pip, "uninstall", "-qq", "--yes", "openvino-telemetry")

    return _environment(name, REQUIREMENTS[name], install)


def baseline(revision_or_python: str) -> Path:
    """An interpreter with kernelserve as of a git revision. An interpreter stands for itself."""
    if os.path.isfile(revision_or_python):
        return Path(revision_or_python).absolute()  # resolving the link would leave its environment
    asked = ["git", "rev-parse", "--verify", "--quiet", f"{revision_or_python}^{{commit}}"]
    commit = subprocess.run(asked, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    if not commit:
        sys.exit(f"{revision_or_python!r} is neither a git revision nor an interpreter.")

    def install(pip: list[object]) -> None:
        with tempfile.TemporaryDirectory() as source:
            _run("git", "archive", "--output", f"{source}/files.tar", commit)
            _run("tar", "--extract", "--file", f"{source}/files.tar", "--directory", source)
            _run(*pip, "install", "-qq", source)

    return _environment(f"kernelserve-{commit[:12]}", [commit], install)


def _environment(name: str, contents: list[str], install: Callable[[list[object]], None]) -> Path:
    """The environment's interpreter. An unfinished or outdated environment is made again."""
    folder = BUILD / "environments" / name
    interpreter = folder / "bin" / "python"
    receipt = folder / "installed.txt"
    wanted = "\n".join([sys.version, *contents])
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"Installing {name} into {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        if name in EXTENDING:
            packages = sysconfig.get_path("purelib", vars={"base": folder})
            Path(packages, "project.pth").write_text(sysconfig.get_path("purelib"))
        install([sys.executable, "-m", "pip", "--python", interpreter])
        receipt.write_text(wanted)
    return interpreter


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], cwd=ROOT, check=True)
