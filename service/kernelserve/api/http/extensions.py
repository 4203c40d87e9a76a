"""ASGI extensions that our connections offer. The application also works without them."""

# An async callable that fills a buffer with the whole of a body whose length is known.
RECEIVE_INTO = "kernelserve.receive_into"
# A callable, safe from any thread, that says whether the connection has closed.
CALLER_GONE = "kernelserve.caller_gone"
