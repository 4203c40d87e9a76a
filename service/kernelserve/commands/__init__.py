"""The commands that call a server through the SDK. Each has `add_arguments` and `run`."""
