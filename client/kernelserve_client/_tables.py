# Written by `make generate` from the operators' declarations. Do not edit.
"""What the SDK must know about operators before it asks a server."""

# A list of values. Every other list is one tensor's numbers.
LIST_INPUT = "xs"
# The inputs for which a bare list of integers is int64.
INDEX_INPUTS = ("ids", "indices", "labels", "lengths")
# The operators that can write a variable, and any flag they need.
WRITE_FLAGS = {"axpy": "in_place", "sgd": "in_place", "adam": None, "assign": None}
# Those that keep integers exact, and what they do with them.
EXACT = {
    "equal": "compares",
    "not_equal": "compares",
    "less": "compares",
    "less_equal": "compares",
    "greater": "compares",
    "greater_equal": "compares",
    "where": "moves",
    "clip": "computes",
    "conv": "computes",
    "conv_transpose": "computes",
    "add": "computes",
    "subtract": "computes",
    "multiply": "computes",
    "divide": "rounds",
    "maximum": "computes",
    "minimum": "computes",
    "pow": "rounds",
    "embedding": "moves",
    "pad": "moves",
    "gather": "moves",
    "reshape": "moves",
    "transpose": "moves",
    "slice": "moves",
    "concat": "moves",
    "cast": "moves",
    "max_pool": "computes",
    "avg_pool": "rounds",
    "mul": "computes",
    "matmul": "computes",
    "reduce_sum": "computes",
    "reduce_mean": "rounds",
    "reduce_max": "computes",
    "reduce_min": "computes",
    "argmax": "compares",
    "top_k": "moves",
    "relu": "computes",
    "abs": "computes",
    "axpy": "computes",
    "sgd": "computes",
    "sum": "computes",
    "assign": "stores",
}
