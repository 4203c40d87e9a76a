"""Where the models are under --models, and how to tell without reading that one has changed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from kernelserve.errors import StartupError

PROGRAM_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
ONNX_FILE = "model.onnx"

# A name is part of URLs, log lines and metrics.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_VERSION = re.compile(r"[0-9]{1,20}")
# Made by file systems and archivers, and never models.
_LITTER = frozenset({"lost+found", "__MACOSX", "__pycache__"})

Fingerprint: TypeAlias = dict[Path, tuple[int, ...] | None]


def is_one_model(root: Path) -> bool:
    """Rather than a folder of models."""
    if is_onnx_file(root) or exists(root / PROGRAM_FILE) or exists(root / ONNX_FILE):
        return True
    if root.is_file():
        raise StartupError(f"{root} is neither a folder nor a file whose name ends in .onnx")
    # `onnx` and `1` may also be the names of models, beside others.
    others = (each for each in _entries(root) if each.is_dir() and each.name != "onnx")
    return bool(usual_onnx(root)) and not any(
        (each / PROGRAM_FILE).exists() or usual_onnx(each)
        for each in others
        if not _VERSION.fullmatch(each.name)
    )


def find_models(root: Path, *, one: bool) -> dict[str, Path]:
    """Whatever should be a model, by name. Raises OSError."""
    if one:
        # A link keeps its name, while its target changes with each revision. "." has none.
        is_named = is_onnx_file(root) or _NAME.fullmatch(root.name)
        return {name_of(root if is_named else root.resolve()): root}
    exists(root)
    entries = _entries(root)
    folders = {each.name: each for each in entries if each.is_dir() or not each.exists()}
    return {each.stem: each for each in entries if is_onnx_file(each)} | {
        name: each for name, each in folders.items() if not is_onnx_file(each)
    }


def name_of(path: Path) -> str:
    return path.stem if is_onnx_file(path) else path.name


def check_name(name: str, path: Path) -> None:
    if not _NAME.fullmatch(name):
        raise StartupError(
            f"rename {str(path.absolute())!r}. A model's name is up to 128 letters, digits, '_', "
            "'.' and '-', and does not start with '.' or '-'."
        )


def is_onnx_file(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def usual_onnx(folder: Path) -> Path | None:
    """As it is laid out by hand, by Hugging Face, or for Triton."""
    numbered = (each for each in _entries(folder) if _VERSION.fullmatch(each.name))
    versions = sorted(numbered, key=lambda each: -int(each.name))
    files = (each / ONNX_FILE for each in (folder, folder / "onnx", *versions))
    return next((file for file in files if file.is_symlink() or file.exists()), None)


def version_of(folder: Path, files: Iterable[Path]) -> str | None:
    """The number of the folder that a model was read from, in Triton's layout."""
    names = (f.parent.name for f in files if f.name == ONNX_FILE and f.parent.parent == folder)
    return next(filter(_VERSION.fullmatch, names), None)


def exists(path: Path) -> bool:
    """A link to nowhere, such as a volume that is not mounted, must not pass for an absence."""
    for each in (path, *path.parents):
        if each.is_symlink() and not each.exists():
            raise StartupError(f"{each} is a link to {each.readlink()}, which does not exist")
    return path.exists()


def fingerprint(path: Path, files: Iterable[Path]) -> Fingerprint:
    """Of `files`, and of those that would change what the model at `path` is by appearing."""
    if is_onnx_file(path):
        watched = [path, path.with_name(PROGRAM_FILE)]
    else:
        watched = [path / PROGRAM_FILE, path / WEIGHTS_FILE]
        with suppress(OSError):
            if onnx := usual_onnx(path):
                watched += [onnx, onnx.with_name(PROGRAM_FILE)]
    return {each: _stamp(each) for each in (*watched, *files)}


def nearby(path: Path, depth: int = 3) -> Iterator[Path]:
    """The files that might be what a model lacks."""
    if is_onnx_file(path):
        path, depth = path.parent, 0
    with suppress(OSError):
        for each in _entries(path):
            if not each.is_dir():
                yield each
            elif depth:
                yield from nearby(each, depth - 1)


def _entries(folder: Path) -> list[Path]:
    visible = (each for each in folder.iterdir() if not each.name.startswith("."))
    return sorted(each for each in visible if each.name not in _LITTER)


def _stamp(path: Path) -> tuple[int, ...] | None:
    """`cp -p` keeps the time of modification, and nothing keeps the time of change."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
