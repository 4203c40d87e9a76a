"""Notices when pip has removed or replaced the SDK package, which holds the server's wire codec.

The server's wheel and the SDK's both install `kernelserve_client`, and pip lets either overwrite
or delete the other's files.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = "kernelserve_client"
_ADVICE = (
    "The server comes with its own copy of the SDK, which installing, upgrading or uninstalling "
    "kernelserve-client in the same environment replaces or deletes. To mend it, run `pip "
    "uninstall kernelserve-client`, then reinstall kernelserve from its wheel or checkout with "
    "`pip install --force-reinstall --no-deps`."
)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Exits with advice if the SDK is missing or unusable, and warns if it is merely another."""
    spec = importlib.util.find_spec(_PACKAGE)
    if spec is None or spec.origin is None:  # an uninstall may leave an empty folder
        sys.exit(f"kernelserve: the package {_PACKAGE} is missing. {_ADVICE}")
    folder = Path(spec.origin).parent
    mismatch = f"{folder} is not the SDK that this server was installed with"
    if replaced := _was_replaced(folder):
        print(f"kernelserve: warning: {mismatch}. {_ADVICE}", file=sys.stderr)
    try:
        yield
    except (ImportError, AttributeError) as error:
        if replaced:
            sys.exit(f"kernelserve: cannot run with that SDK: {error}")
        if _PACKAGE in str(error):
            sys.exit(f"kernelserve: {mismatch}: {error}. {_ADVICE}")
        raise


def _was_replaced(folder: Path) -> bool:
    """Compares the files with the installer's hashes, since two builds may have one version."""
    record = importlib.metadata.distribution("kernelserve").read_text("RECORD") or ""
    return any(
        _hash_of(folder.parent / path) != recorded
        for path, recorded, _ in filter(None, csv.reader(record.splitlines()))
        if path.startswith(f"{_PACKAGE}/") and path.endswith(".py") and recorded
    )


def _hash_of(path: Path) -> str | None:
    if not path.is_file():
        return None
    digest = hashlib.sha256(path.read_bytes()).digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
