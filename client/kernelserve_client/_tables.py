# Written by `make generate` from the operators' declarations. Do not edit.
"""What the SDK must know about operators before it asks a server."""

# A list of values. Every other list is one tensor's numbers.
LIST_INPUT = "xs"
# The inputs for which a bare list of integers is int64.
INDEX_INPUTS = ("ids", "labels", "lengths")
# The operators that can write a variable, and what makes them.
WRITE_FLAGS = {"axpy": "in_place", "sgd": "in_place"}
# Those that keep integers exact, and what they do with them.
EXACT = {
    "add": "computes",
    "subtract": "computes",
    "multiply": "computes",
    "divide": "computes",
    "maximum": "computes",
    "minimum": "computes",
    "embedding": "moves",
    "reshape": "moves",
    "transpose": "moves",
    "slice": "moves",
    "concat": "moves",
    "cast": "moves",
    "mul": "computes",
    "matmul": "computes",
    "reduce_sum": "computes",
    "reduce_mean": "computes",
    "relu": "computes",
    "axpy": "computes",
    "sgd": "computes",
    "sum": "computes",
}
