"""The kernelserve server. Its interfaces are the command line and HTTP; every module is private."""

import os

__version__: str
__all__ = ["__version__"]

# OpenMP reads these as oneDNN loads it, and pins the loading thread to one CPU. Every later thread
# would inherit that. Kernels run on our own thread pool, so OpenMP has no threads to place.
for _name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET"):
    os.environ.pop(_name, None)


def __getattr__(name: str) -> str:
    """Looks the version up on demand, since the command handles no signal during this import."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib.metadata import version

    return globals().setdefault(name, version("kernelserve"))  # type: ignore[no-any-return]
