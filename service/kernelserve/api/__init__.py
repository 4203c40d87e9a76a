"""The ASGI application: bytes to a request, and a result to bytes. No arithmetic."""
