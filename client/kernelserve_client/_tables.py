# Written by `make generate` from the operators' declarations. Do not edit.
"""What the SDK must know about operators before it asks a server."""

# A list of values. Every other list is one tensor's numbers.
LIST_INPUT = "xs"
# The inputs for which a bare list of integers is int64.
INDEX_INPUTS = ("ids", "labels", "lengths")
