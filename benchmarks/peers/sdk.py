"""kernelserve's SDK, in whichever version the worker's environment has."""

from benchmarks import LOOPBACK
from benchmarks.cases import Arrays, Case
from benchmarks.timing import Timed, stopwatch
from benchmarks.worker import Variants
from kernelserve_client import Client


def variants(job: tuple[Case, int]) -> Variants:
    case, port = job
    client = Client(f"http://{LOOPBACK}:{port}")
    arrays = case.arrays()
    inputs = arrays | {name: client.put(arrays[name]) for name in case.weights}

    def round_trip() -> Timed:
        op, attrs, output = case.op, case.attrs, case.output
        return stopwatch(lambda: client.call(op, inputs, attrs, [output])[output])

    return {"defaults": round_trip}


def runs_onnx() -> bool:
    return hasattr(Client, "load")


def model_variants(job: tuple[str, Arrays, int]) -> Variants:
    name, inputs, port = job
    client = Client(f"http://{LOOPBACK}:{port}")
    timed = stopwatch(lambda: next(iter(client.run_model(name, inputs).outputs.values())))
    return {"defaults": lambda: timed}
