"""The commands other than `serve`. Each has `add_arguments` and `run`."""


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
