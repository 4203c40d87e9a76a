"""Runs what no request can, private operators and attributes, as a graph of one node."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.ops import ALL_OPERATORS, OPERATORS
from kernelserve.passes import planner_of
from kernelserve.runtime.machine import usable_cpus
from kernelserve.wire import NUMPY_DTYPES

LIMITS = Limits(memory=1 << 30, work=1e12, rank=16)


def is_public(op, attrs):
    attrs = attrs or {}
    if op not in OPERATORS or attrs.get("activation") in ("clip", "hard_swish"):
        return False
    declared = OPERATORS[op].attr_named
    return not any(declared[name].private for name in attrs if name in declared)


def graph_of(op, types, attrs, outputs=None):
    """`types` has those of the inputs and of the run-time attributes, whose sizes may be names."""
    operator, graph = ALL_OPERATORS[op], Graph()
    values = {name: Value(name, each) for name, each in types.items()}
    graph.inputs = {value: (feed,) for feed, value in enumerate(values.values())}
    fixed = {}
    for name, value in attrs.items():
        if isinstance(value, list):
            fixed[name] = tuple(value)
        elif value is not None:
            is_list = operator.attr_named[name].kind in ("axes", "dims")
            fixed[name] = (value,) if is_list else value
    names = outputs and {name: name for name in outputs}
    inputs = {name: (value,) for name, value in values.items()}
    graph.outputs = dict(graph.add(operator, inputs, fixed, names, op).outputs)
    return graph


def run(op, inputs, attrs=None, outputs=None, threads=None):
    """The outputs by name, and the kernels that ran. An input may be given as a constant."""
    _native.configure(threads or usable_cpus(), 1 << 26)
    operator, attrs = ALL_OPERATORS[op], dict(attrs or {})
    given = inputs | {n: attrs.pop(n) for n in list(attrs) if operator.attr_named[n].runtime}
    arrays = {name: as_array(operator, name, value) for name, value in given.items()}
    types = {name: TensorType(x.dtype.name, x.shape) for name, x in arrays.items()}
    graph = graph_of(op, types, attrs, outputs)

    buffers = [
        _native.Resident(x.tobytes(), False) if isinstance(given[name], dict) else x.tobytes()
        for name, x in arrays.items()
    ]
    plan = planner_of(graph, name=op).plan({}, {}, LIMITS)
    try:
        results, kernels, *_ = plan.executable.run([*buffers, *plan.own_inputs], None)
    except _native.StepFailed as failure:
        raise ServiceError("invalid_value", failure.args[1]).within(op) from None
    return {
        name: np.frombuffer(data, NUMPY_DTYPES[slot.dtype]).reshape(slot.shape)
        for (name, slot), data in zip(plan.outputs.items(), results, strict=True)
    }, kernels.strip()


def as_array(operator, name, value):
    if isinstance(value, dict):
        return value["tensor"]
    if isinstance(value, np.ndarray | np.generic):
        return value
    array, spec = np.array(value), operator.input_named.get(name)
    return array if spec and spec.indices and array.dtype == "int64" else array.astype("float32")


class Graphs:
    """Takes calls as a server does, in this process or else in `pool`."""

    def __init__(self, pool=None, threads=None):
        self.pool, self.threads = pool, threads

    def call(self, op, inputs, attrs=None, outputs=None):
        arguments = op, inputs, attrs, outputs, self.threads
        results, impl = self.pool.submit(run, *arguments).result() if self.pool else run(*arguments)
        return {"outputs": results, "kernels": [{"impl": impl}]}


@contextmanager
def graphs_elsewhere(env, threads):
    """A process keeps to one instruction set and one thread pool."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, env):
            pool.submit(int)  # which starts it
        yield Graphs(pool, threads)
