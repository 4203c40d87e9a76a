"""The token loop: continuous batching over key-value caches that stay on the server."""
