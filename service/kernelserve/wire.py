"""All that the server takes from the SDK's package: the values on the wire, and their codec."""

from kernelserve_client._wire import *  # noqa: F403
