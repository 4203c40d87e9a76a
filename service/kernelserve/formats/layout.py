"""Where the models are under --models, and how to tell without reading that one has changed."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from kernelserve.errors import StartupError
from kernelserve.settings import DEFAULT_DATA_DIR

PROGRAM_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
ONNX_FILE = "model.onnx"
CONFIG_FILE = "config.pbtxt"
GENAI_FILE = "genai_config.json"
DECODER_FILE = "decoder_model_merged.onnx"
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "modules.json",
    "1_Pooling/config.json",
)

# A name is part of URLs, log lines and metrics.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_VERSION = re.compile(r"0|[1-9][0-9]{0,19}")  # Triton skips a number with a leading zero
# model.onnx, and the optimised and quantised copies that exporters put beside it.
_EXPORT = re.compile(r"model([_.-](O\d|opt|sim|q|u?int\d|fp16|bf16|bnb).*)?\.onnx")
# The files of one model that Optimum exported with its cache, and their copies.
_PART = re.compile(r"(encoder|decoder|decoder_with_past)_model([_.-].*)?\.onnx")
# The weights that transformers saves, whole or in shards.
_CHECKPOINT = re.compile(r"model(-.*)?\.safetensors|pytorch_model(-.*)?\.bin|tf_model\.h5")
# Made by file systems, archivers and this server, and never models.
_LITTER = frozenset({"lost+found", "__MACOSX", "__pycache__", DEFAULT_DATA_DIR.name})

Fingerprint: TypeAlias = dict[Path, tuple[int, ...] | None]


class Source(NamedTuple):
    """Where a model, or one version of it, is read from."""

    path: Path  # a folder or an ONNX file
    options: Path | None = None  # a model.json outside `path` that may hold options for it
    version: str | None = None
    onnx_name: str = ONNX_FILE
    in_policy: bool = False  # a version_policy names it, so it is served beside the others


class Root:
    """The path that --models names: one model, or a folder of them.

    No file or folder that is added to it may take a name away. So a root that starts as one model
    stays one, and a root that looks like both is served as both.
    """

    def __init__(self, path: Path, name: str | None = None) -> None:
        """With a `name`, the path is that one model."""
        self._path = path
        self._name = name
        self._is_model = is_onnx_file(path) or _holds_model(path)
        self._is_only_model = self._is_model and not _holds_other_models(path)

    def models(self) -> dict[str, Source]:
        """Whatever should be a model, by name. Raises StartupError."""
        try:
            return self._find(self._path)
        except OSError as error:
            raise StartupError(unreadable(error, self._path)) from None

    def _find(self, root: Path) -> dict[str, Source]:
        if self._name:
            return {self._name: source_at(root)}
        # A link keeps its name, while its target changes with each revision. "." has none.
        is_named = is_onnx_file(root) or _NAME.fullmatch(root.name)
        itself = {_name_of(root if is_named else root.resolve()): source_at(root)}
        if self._is_only_model or needs_export(root):
            return itself
        if exists(root) and root.is_file():
            raise StartupError(f"{root} is neither a folder nor a file whose name ends in .onnx")
        if holds_model := _holds_model(root):
            self._is_model = self._is_model or not _holds_other_models(root)
        entries = _entries(root)
        files = {_name_of(each): Source(each) for each in entries if is_onnx_file(each)}
        folders = {
            _name_of(each): Source(each)
            for each in entries
            if os.path.isdir(each) or not (os.path.exists(each) or is_onnx_file(each))
        }
        whole = {name: each for name, each in folders.items() if _holds_model(each.path)}
        # If two have one name, the later wins, as the likelier to be a model.
        return folders | files | (itself if holds_model and self._is_model else {}) | whole


def source_at(path: Path) -> Source:
    """The source for a path that was given as a model. A file's options may lie beside it."""
    return Source(path, path.with_name(PROGRAM_FILE) if is_onnx_file(path) else None)


def allowed_versions(model: Source) -> list[Source]:
    """The versions to try, highest first. Without a version_policy all are allowed. A model in the
    folder itself comes last, unless there are versions and a config.pbtxt. Raises StartupError."""
    folder, onnx_name, in_policy, last = model.path, "", False, []
    if not (numbers := _version_numbers(folder)):
        return [model]
    own = _peek_program_file(folder)
    if own.chosen:
        return [model._replace(version=own.chosen if _VERSION.fullmatch(own.chosen) else None)]
    if os.path.lexists(config := folder / CONFIG_FILE):
        from .triton import read_config  # protobuf is slow to import

        try:
            numbers, onnx_name, in_policy = read_config(config, numbers)
        except OSError as error:
            raise StartupError(unreadable(error, config)) from None
    elif own.is_program or usual_onnx(folder):
        numbers = [n for n in numbers if str(n) not in own.parts and _holds_files(folder / str(n))]
        last = [model]
    options, onnx_name = folder / PROGRAM_FILE, onnx_name or ONNX_FILE
    versions = [Source(folder / str(n), options, str(n), onnx_name, in_policy) for n in numbers]
    return versions + last


def unreadable(error: OSError, path: Path) -> str:
    return f"cannot read {error.filename or path}: {error.strerror or error}"


def needs_export(folder: Path) -> bool:
    """Whether it is a model as transformers saves it, with nothing in it that could be served."""
    entries = _entries_if_any(folder)
    return (
        folder / "config.json" in entries
        and any(_CHECKPOINT.fullmatch(each.name) for each in entries)
        and not _holds_model(folder)
        and not any(is_onnx_file(each) or _holds_model(each) for each in entries)
    )


def export_advice(place: str, model: str) -> str:
    """`model` is a folder, or a repository on the Hub."""
    folder = shlex.quote(f"{Path(model).absolute().name}-onnx")
    return (
        f"{place} has no ONNX file. In another virtual environment, since Optimum would downgrade "
        "this server's huggingface-hub, run `pip install 'optimum-onnx[onnxruntime]'` and "
        f"`optimum-cli export onnx --model {shlex.quote(model)} {folder}`. Then serve {folder}."
    )


def encodable(text: str) -> str:
    """A file's name need not be UTF-8, but a reply must be."""
    return text.encode(errors="backslashreplace").decode()


def check_name(name: str, path: Path) -> None:
    if not _NAME.fullmatch(name):
        raise StartupError(
            f"rename {str(path.absolute())!r}. A model's name is up to 128 letters, digits, '_', "
            "'.' and '-', and does not start with '.' or '-'."
        )


def is_onnx_file(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not os.path.isdir(path)


def usual_onnx(folder: Path, name: str = ONNX_FILE) -> Path | None:
    """The folder's ONNX file, there or in onnx/. Triton allows a folder in place of the file."""
    names = [named_by_genai(folder), name, DECODER_FILE] if name == ONNX_FILE else [name]
    for path in (place / each for each in names if each for place in (folder, folder / "onnx")):
        if os.path.lexists(path):
            return path / ONNX_FILE if os.path.isdir(path) else path
    return None


def encoder_of(decoder: Path) -> Path | None:
    """The encoder beside a merged decoder, or beside a copy such as `..._quantized.onnx`."""
    before, merged, suffix = decoder.name.partition(Path(DECODER_FILE).stem)
    encoder = decoder.with_name(f"encoder_model{suffix}")
    return encoder if merged and not before and os.path.lexists(encoder) else None


def named_by_genai(folder: Path) -> str | None:
    """Errors are reported when the file is read."""
    with suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
        if (path := folder / GENAI_FILE).is_file():
            return Path(json.loads(path.read_bytes())["model"]["decoder"]["filename"]).name
    return None


def exists(path: Path) -> bool:
    """Whether the path exists. A dangling link, as to an unmounted volume, raises StartupError."""
    for each in (path, *path.parents):
        if each.is_symlink() and not each.exists():
            raise StartupError(f"{each} is a link to {each.readlink()}, which does not exist")
    return path.exists()


def fingerprint(model: Source, files: Iterable[Path] = ()) -> Fingerprint:
    """The stamps of `files`, and of those that would change what the model is by appearing."""
    versions = (model.path / str(number) for number in _version_numbers(model.path))
    markers = (file for path in (model.path, *versions) for file in _marker_files(path))
    return stamps([*files, *markers, model.options or model.path / CONFIG_FILE])


def stamps(files: Iterable[Path]) -> Fingerprint:
    return {each: _stamp(each) for each in files}


def nearby(path: Path, depth: int = 3) -> Iterator[Path]:
    """The files around a model that failed, one of which may be what it lacked."""
    if is_onnx_file(path):
        path, depth = path.parent, 0
    with suppress(OSError):
        for each in _entries(path):
            if not os.path.isdir(each):
                yield each
            elif depth:
                yield from nearby(each, depth - 1)


def _marker_files(path: Path) -> list[Path]:
    """The files whose presence says what kind of model is at `path`."""
    if is_onnx_file(path):
        return [path]
    files = [path / PROGRAM_FILE, path / WEIGHTS_FILE]
    if onnx := usual_onnx(path):
        files += filter(None, [onnx, onnx.with_name(PROGRAM_FILE), encoder_of(onnx)])
    return files


def _name_of(path: Path) -> str:
    return encodable(path.stem if is_onnx_file(path) else path.name)


def _holds_files(folder: Path) -> bool:
    """Whether a model's files are in the folder itself, and not in versions."""
    return os.path.lexists(folder / PROGRAM_FILE) or usual_onnx(folder) is not None


def _holds_model(folder: Path) -> bool:
    has_config = os.path.lexists(folder / CONFIG_FILE)  # which may give the files any name
    return _holds_files(folder) or any(
        has_config or _holds_files(folder / str(number)) for number in _version_numbers(folder)
    )


def _holds_other_models(folder: Path) -> bool:
    """Whether it holds a model that is not a part, a version or an export of its own model."""
    chosen, parts, _ = _peek_program_file(folder)
    own = usual_onnx(folder)
    copies = _PART if own and own.name == DECODER_FILE else _EXPORT
    return any(
        not (chosen or copies.fullmatch(each.name)) if is_onnx_file(each) else _holds_model(each)
        for each in _entries_if_any(folder)
        if not each.name.isdigit()
        and each.name not in {"onnx", ONNX_FILE, chosen, *parts}
        and each != own
    )


class _ProgramFile(NamedTuple):
    chosen: str | None = None  # the entry of the folder that holds the file that `onnx` names
    parts: Collection[str] = ()  # the entries that hold a program's `models`
    is_program: bool = False


def _peek_program_file(folder: Path) -> _ProgramFile:
    """What the folder's model.json says of its layout. Errors are reported when it is read."""
    with suppress(OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError):
        if (path := folder / PROGRAM_FILE).is_file():
            document = json.loads(path.read_bytes())
            if (onnx := document.get("onnx")) and os.path.lexists(folder / onnx):
                return _ProgramFile(chosen=Path(onnx).parts[0])
            parts = {Path(each).parts[0] for each in (document.get("models") or {}).values()}
            return _ProgramFile(None, parts, "steps" in document)
    return _ProgramFile()


def _version_numbers(folder: Path) -> list[int]:
    """The folder's versions, highest first. An empty folder is not a version yet."""
    numbered = (each for each in _entries_if_any(folder) if _VERSION.fullmatch(each.name))
    versions = (
        each
        for each in numbered
        if not os.path.isfile(each) and (_entries_if_any(each) or not os.access(each, os.R_OK))
    )
    return sorted((int(each.name) for each in versions), reverse=True)


def _entries_if_any(folder: Path) -> list[Path]:
    try:
        return _entries(folder)
    except OSError:
        return []


def _entries(folder: Path) -> list[Path]:
    visible = (each for each in folder.iterdir() if not each.name.startswith("."))
    return sorted(each for each in visible if each.name not in _LITTER)


def _stamp(path: Path) -> tuple[int, ...] | None:
    """What changes when the file does. It includes ctime, since `cp -p` preserves mtime."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
