"""Scheduling, plans and resident tensors. Nothing here knows about HTTP."""
