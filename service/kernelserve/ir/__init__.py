"""Sizes, types, operators and graphs. Nothing here is native, or knows any one operator."""
