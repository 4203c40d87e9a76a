"""Writes what follows from the operators' declarations: the reference, and part of the SDK."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
