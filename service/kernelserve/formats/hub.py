"""`hf://OWNER/NAME`: a model on the Hugging Face Hub, fetched into the Hub's usual cache."""

from __future__ import annotations

import glob
import logging
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

from kernelserve.errors import StartupError

from . import layout
from .layout import DECODER_FILE, GENAI_FILE, ONNX_FILE, Root

_REFERENCE = re.compile(r"(?P<repository>[\w.-]+/(?P<name>[\w.-]+))(@(?P<revision>.+))?", re.ASCII)
_SMALL_FILES = [*layout.TEXT_FILES, GENAI_FILE, "generation_config.json"]


def root_of(models: Path) -> Root:
    """What --models names, downloaded first if it is on the Hub. Raises StartupError."""
    if models.parts[:1] != ("hf:",):  # a path has lost the second slash
        return Root(models)
    place = "/".join(models.parts[1:])
    if not (match := _REFERENCE.fullmatch(place)):
        form = "hf://OWNER/NAME or hf://OWNER/NAME@REVISION"
        raise StartupError(f"a model on the Hub is written {form}, not hf://{place}")
    return Root(_fetch(match["repository"], match["revision"]), match["name"])


def _fetch(repository: str, revision: str | None) -> Path:
    """The model's folder, or its file if that has an unusual name."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, model_info, snapshot_download  # slow to import

    for client in "httpx", "httpx2":  # which would log each request, across the progress bar
        logging.getLogger(client).setLevel(logging.WARNING)

    def download(files: Collection[str], is_offline: bool) -> Path:
        patterns = [glob.escape(each) for each in files]
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=patterns, local_files_only=is_offline
            )
        )

    try:
        try:
            siblings = model_info(repository, revision=revision, timeout=10).siblings
            listed, is_offline = [each.rfilename for each in siblings or ()], False
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception as error:  # each HTTP library has its own
            try:
                folder = download(_SMALL_FILES, True)
            except OSError:
                raise error from None
            listed, is_offline = [str(p.relative_to(folder)) for p in folder.rglob("*")], True
            if not any(each.endswith(".onnx") for each in listed):
                raise
            print(f"kernelserve: using the cached hf://{repository}: {error}", file=sys.stderr)
        named = None
        if GENAI_FILE in listed:
            named = layout.named_by_genai(download([GENAI_FILE], is_offline))
        graphs = _graphs(repository, listed, named)
        # External data has its graph's name, and a suffix such as _data.
        large = [each for each in listed if each.startswith(tuple(graphs))]
        folder = download([*large, *(each for each in _SMALL_FILES if each in listed)], is_offline)
    except StartupError:
        raise
    except errors.GatedRepoError:
        message = "is gated. Accept its terms on the Hub, and set HF_TOKEN."
        raise StartupError(f"hf://{repository} {message}") from None
    except errors.RepositoryNotFoundError:
        message = "was not found. Check the name, and set HF_TOKEN if it is private."
        raise StartupError(f"hf://{repository} {message}") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"hf://{repository} has no revision {revision!r}") from None
    except Exception as error:
        raise StartupError(f"cannot download hf://{repository}: {error}") from None
    return folder if layout.usual_onnx(folder) else folder / graphs[0]


def _graphs(repository: str, listed: Collection[str], named: str | None) -> list[str]:
    """The ONNX files that would be served from a whole copy of the repository."""
    for name in filter(None, (named, ONNX_FILE, DECODER_FILE)):
        for place in "", "onnx/":
            if place + name in listed:
                encoder = f"{place}encoder_model.onnx"
                return [place + name, *[encoder] * (name == DECODER_FILE and encoder in listed)]
    graphs = sorted(each for each in listed if each.endswith(".onnx"))
    if not graphs:
        raise StartupError(layout.export_advice(f"hf://{repository}", repository))
    if len(graphs) > 1:
        raise StartupError(
            f"hf://{repository} has no {ONNX_FILE}, but {len(graphs)} other ONNX files, such as "
            f"{graphs[0]}. Fetch one with `hf download {repository} FILE --local-dir FOLDER`, "
            "and serve that."
        )
    return graphs
