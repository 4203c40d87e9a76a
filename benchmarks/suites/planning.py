"""What a shape that was never seen costs, and what constants that were folded cost afterwards."""

from collections.abc import Sequence

import numpy as np

from benchmarks import reference
from benchmarks.bench import Bench, checked
from benchmarks.models import MODELS, Model
from benchmarks.report import Row, Section, Target, at_most, number, share_at_most, times, timings
from benchmarks.timing import stopwatch
from benchmarks.whole_models import right_answers
from kernelserve_client import Program

METHOD = """
    A new server answers one call, and then calls at batch 1 whose lengths or widths all differ, in
    a random order. The share is the sum of their `prepare_us` over that of their `compute_us`. The
    folded program multiplies 4 rows by a 768x3072 constant that it first transposes and scales, and
    is compared, by its warm round trip, with a program of the product alone.
"""
# Each model's first size, the new ones, and the most that preparing them may take.
NEW_SHAPES = [
    (MODELS["minilm"], 128, range(40, 91), 0.05),
    (MODELS["ocr-recogniser"], 320, range(328, 720, 8), 0.2),
]
FOLDED = "folded program"
TURN_SECONDS = 0.2


def run(bench: Bench) -> Section | None:
    shapes = [_new_shapes(bench, *each) for each in NEW_SHAPES if bench.selects(each[0].name)]
    folded = [_folded(bench)] if bench.selects(FOLDED) else []
    if not (found := shapes + folded):
        return None
    tables = [[row for row, _ in each] for each in (shapes, folded)]
    return Section("New shapes and folding", METHOD, tables, [target for _, target in found])


def _new_shapes(
    bench: Bench, model: Model, first: int, sizes: Sequence[int], goal: float
) -> tuple[Row, Target]:
    requests = [model.inputs(1, size) for size in np.random.default_rng(0).permutation(sizes)]
    wanted = right_answers(bench, bench.worker("onnxruntime", "onnxruntime"), model, requests)
    with bench.alone(), bench.new_server("--models", model.file().parent) as server:
        server.client.run_model(model.name, model.inputs(1, first))
        results = [server.client.run_model(model.name, inputs) for inputs in requests]
    for result, answer in zip(results, wanted, strict=True):
        reference.check_model(model.name, *result.outputs.values(), answer)
    preparing = np.mean([each.timing.prepare_us for each in results])
    computing = np.mean([each.timing.compute_us for each in results])
    name, share = f"{model.name}, {sizes[0]} to {sizes[-1]}", preparing / computing
    row = {"New shapes": name, "Preparing": number(preparing), "Computing": number(computing)}
    return row | {"Share": f"{share:.1%}"}, share_at_most(f"Preparing {name}", share, goal)


def _folded(bench: Bench) -> tuple[Row, Target]:
    random, server = np.random.default_rng(0), bench.serve()
    x, weight = (random.standard_normal(shape, np.float32) for shape in ((4, 768), (3072, 768)))
    ready = np.ascontiguousarray(weight.T) * np.float32(0.5)

    folded, plain = Program(), Program()
    scaled = folded.multiply(folded.transpose(weight), 0.5)
    folded.output(y=folded.matmul(folded.input("x", "float32", x.shape), scaled))
    plain.output(y=plain.matmul(plain.input("x", "float32", x.shape), ready))

    wanted = x.astype(np.float64) @ ready
    contenders = {
        name: checked(name, stopwatch(lambda p=p: server.client.run(p, {"x": x}).y), wanted, server)
        for name, p in {"Folded": folded, "Plain": plain}.items()
    }
    series = bench.compare(FOLDED, contenders, TURN_SECONDS)
    ratio = series["Folded"].over(series["Plain"])
    row = {"Workload": FOLDED, **timings(series), "Ratio": times(ratio)}
    return row, at_most("A folded program, against the plain product", ratio, 1.2)
