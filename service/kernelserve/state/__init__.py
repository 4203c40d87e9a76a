"""What outlives a request: resident tensors, idempotency records and checkpoints."""
