"""The kernelserve server. Its interfaces are the command line and HTTP; every module is private."""

from importlib.metadata import version

__version__ = version("kernelserve")
__all__ = ["__version__"]
