"""Real models loaded as int8 and bfloat16: their speed, and how close they stay to float32."""

from functools import partial

import numpy as np

from benchmarks import reference
from benchmarks.bench import Bench, Contender, contender
from benchmarks.models import MODELS, Model
from benchmarks.report import Row, Section, Target, at_least, times, timings
from benchmarks.server import Server
from benchmarks.timing import stopwatch
from benchmarks.whole_models import PEER, job_of

METHOD = """
    The SDK's round trip at batch 1, in milliseconds, to one server that has the model at each
    precision. ONNX Runtime runs MiniLM's published int8 file in process. The other CPUs are this
    one, capped with `ONEDNN_MAX_CPU_ISA` and `KERNELSERVE_ISA`, which ONNX Runtime does not heed.
    A cosine is to float32's result on the same seeded input: for MiniLM, between the means over
    the tokens. The last table has files that were published or exported quantised, against
    their float32 originals.
"""
CPUS = {
    "this CPU": {},
    "AVX-512": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"},
    "AVX2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "KERNELSERVE_ISA": "avx2"},
}
NAMES = "minilm", "resnet50", "tagger"
QUANTISED_FILES = "minilm-int8", "conformer-qdq"
ROUNDED = "bfloat16", "int8"
ONNXRUNTIME = "ONNX Runtime, int8 file"
TURN_SECONDS, MOST_ROUNDS, MILLISECOND = 0.2, 5, 1000
LEAST_COSINE = 0.9  # below this an answer is wrong, and not just rounded


def run(bench: Bench) -> Section | None:
    speeds, cosines, files, targets = [], [], [], []
    for cpu in _distinct_cpus(bench):
        for model in (MODELS[name] for name in NAMES if bench.selects(f"{name}, {cpu}")):
            speed, cosine, own = _measure(bench, model, cpu)
            speeds.append(speed)
            cosines.append(cosine)
            targets += own
        for model in (MODELS[name] for name in QUANTISED_FILES if bench.selects(f"{name}, {cpu}")):
            row, target = _measure_file(bench, model, cpu)
            files.append(row)
            targets.append(target)
    tables = [table for table in (speeds, cosines, files) if table]
    return Section("Precision", METHOD, tables, targets) if tables else None


def _distinct_cpus(bench: Bench) -> list[str]:
    """A cap at or above this CPU's instruction set would only measure this CPU again."""
    by_isa: dict[str, str] = {}
    for cpu, env in CPUS.items():
        with bench.new_server(env=env) as server:
            by_isa.setdefault(server.client.info()["isa"], cpu)
    return list(by_isa.values())


def _measure(bench: Bench, model: Model, cpu: str) -> tuple[Row, Row, list[Target]]:
    name, server = f"{model.name}, {cpu}", bench.serve(env=CPUS[cpu])
    has_bfloat16 = server.client.info()["native_bfloat16"]
    contenders, answers = {}, {}
    for precision in "float32", *ROUNDED:
        contenders[precision], answers[precision] = _ours(server, model, precision)
    if has_peer := model.name == "minilm" and not CPUS[cpu]:
        contenders[ONNXRUNTIME], answers[ONNXRUNTIME] = _published(bench, answers["float32"])
    exact = answers.pop("float32")
    cosines = {who: _cosine(model, answer, exact) for who, answer in answers.items()}
    if not all(cosine >= LEAST_COSINE for cosine in cosines.values()):
        raise reference.WrongAnswerError(f"{name}: the cosines to float32 are {cosines}")
    series = bench.compare(name, contenders, TURN_SECONDS, MOST_ROUNDS)
    server.stop()

    speeds = {each: series["float32"].over(series[each]) for each in ROUNDED}
    goal = 1.4 if has_bfloat16 else 0.95
    targets = [at_least(f"bfloat16: speed against float32, {name}", speeds["bfloat16"], goal)]
    if has_peer:
        speed = series[ONNXRUNTIME].over(series["int8"])
        targets.append(at_least(f"int8: speed against ONNX Runtime's int8, {name}", speed, 1))
    if model.name == "minilm":
        measure, cosine = f"int8: cosine to float32's embedding, {name}", cosines["int8"]
        targets.append(Target(measure, "at least 0.99", f"{cosine:.4f}", cosine >= 0.99))
    ratios = {f"Speed of {each}": times(speed) for each, speed in speeds.items()}
    return (
        {"Model": name, **ratios, **timings(series, MILLISECOND)},
        {"Cosine to float32": name, **{who: f"{each:.5f}" for who, each in cosines.items()}},
        targets,
    )


def _measure_file(bench: Bench, model: Model, cpu: str) -> tuple[Row, Target]:
    assert model.quantised_from
    name, server = f"{model.name}, {cpu}", bench.serve(env=CPUS[cpu])
    original, exact = _ours(server, MODELS[model.quantised_from], "float32")
    quantised, answer = _ours(server, model, "float32")
    if not (cosine := _cosine(MODELS[model.quantised_from], answer, exact)) >= LEAST_COSINE:
        raise reference.WrongAnswerError(f"{name}: the cosine to float32 is {cosine}")
    contenders = {"float32": original, "quantised": quantised}
    series = bench.compare(name, contenders, TURN_SECONDS, MOST_ROUNDS)
    server.stop()
    speed = series["float32"].over(series["quantised"])
    row = {"Quantised file": name, "Speed": times(speed), **timings(series, MILLISECOND)}
    return row, at_least(f"A quantised file: speed against float32, {name}", speed, 1)


def _ours(server: Server, model: Model, precision: str) -> tuple[Contender, np.ndarray]:
    loaded = server.client.load(model.file(), precision=precision)
    timed = stopwatch(partial(server.client.run_model, loaded, model.samples()[0]))
    (answer,) = timed()[1].outputs.values()
    return contender(timed, server), answer.copy()


def _published(bench: Bench, exact: np.ndarray) -> tuple[Contender, np.ndarray]:
    model, peer = MODELS["minilm-int8"], bench.worker("onnxruntime", "onnxruntime")
    job = job_of(bench, model)
    answer = peer.call(f"{PEER}:answer", job)
    check = partial(reference.check_within, 3 * np.abs(answer - exact).max())
    return bench.tuned(f"{PEER}:variants", job, exact, peer, check=check), answer


def _cosine(model: Model, found: np.ndarray, exact: np.ndarray) -> float:
    x, y = (each.mean(1) if model.name == "minilm" else each for each in (found, exact))
    x, y = x.astype(np.float64).ravel(), y.astype(np.float64).ravel()
    return float(x @ y / (np.linalg.norm(x) * np.linalg.norm(y)))
