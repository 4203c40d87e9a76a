"""Splits a request into the buffers that feed a plan, and the key of that plan."""
