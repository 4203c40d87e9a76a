"""Bounded trials of a server under sustained load, on loopback."""

from dataclasses import dataclass

CALLERS = 16


@dataclass
class Finding:
    requirement: str
    found: str
    holds: bool
