"""Each kernel of ours that stands in for one of oneDNN's, against that one."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import reference
from benchmarks.bench import Bench, Contender
from benchmarks.one_kernel import SCALE, Job
from benchmarks.report import Row, Section, Target, at_least, number
from benchmarks.timing import Ratio, geometric_mean
from benchmarks.worker import Worker

METHOD = """
    A cell gives oneDNN's time over ours, and then ours in microseconds, in process and with
    resident inputs. In the first table oneDNN runs as it would if our kernel were deleted: under
    `KERNELSERVE_BACKEND=onednn`, with the same tiling and threads. `oneDNN runs` says that the
    selector does not choose ours there. `in a model` takes turns with 96 MiB of weights, which so
    come from memory. In the second, both have one thread, and oneDNN's
    primitive is called directly; a cell also says if that is a slow reference kernel, or if it
    is wrong where ours is exact. The other CPUs are this one, capped with `ONEDNN_MAX_CPU_ISA`
    and `KERNELSERVE_ISA`.
"""
# For each, the flag of /proc/cpuinfo that it needs, and its caps.
CPUS = {
    "AMX": ("amx_int8", {}),
    "AVX-512": ("avx512_vnni", {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}),
    "AVX2": ("avx2", {"ONEDNN_MAX_CPU_ISA": "AVX2", "KERNELSERVE_ISA": "avx2"}),
}
OURS, ONEDNN = "benchmarks.one_kernel", "benchmarks.peers.onednn"
MODEL_BYTES = 96 << 20  # as ResNet-50 and MiniLM have
TURN_SECONDS, LEAST_GAIN = 0.025, 1.05
ROUNDED_TOLERANCE = 0.05  # of the largest value: the back ends quantise weights differently


def _matmul(m: int, k: int, n: int, precision: str = "float32") -> Job:
    return Job("matmul", {"x": (m, k), "y": (k, n)}, {"precision": precision})


def _image(op: str, side: int, channels: int, **attrs: object) -> Job:
    listed = {name: (each,) if isinstance(each, int) else each for name, each in attrs.items()}
    return Job(op, {"x": (1, side, side, channels)}, listed | {"channels_last": True})


def _conv(side: int, weight: tuple[int, ...], groups: int = 1, **attrs: object) -> Job:
    job = _image("conv", side, weight[1] * groups, padding=weight[2] // 2, **attrs)
    return replace(
        job, shapes={**job.shapes, "weight": weight}, attrs={**job.attrs, "groups": groups}
    )


def _transposed(sizes: tuple[int, ...], weight: tuple[int, ...], stride: int, padding: int) -> Job:
    attrs = {"stride": (stride,), "padding": (padding,), "channels_last": True}
    return Job("conv_transpose", {"x": (1, *sizes, weight[0]), "weight": weight}, attrs)


def _recurrent(op: str, gates: int, sequences: int, **attrs: object) -> Job:
    weight = 256, gates * 256
    shapes = {"x": (32, sequences, 256), "weight_x": weight, "weight_h": weight}
    return Job(op, shapes, attrs, "hidden")


def _in_a_model(jobs: Mapping[str, Job]) -> dict[str, Job]:
    """Each job, and again with weights that have left the caches since their last use."""

    def cold(job: Job) -> Job:
        nbytes = 4 * max(map(math.prod, job.shapes.values()))
        return replace(job, layers=-(-MODEL_BYTES // nbytes))

    return {**jobs, **{f"{name}, in a model": cold(job) for name, job in jobs.items()}}


SELECTED = {
    "float32 GEMM": _in_a_model(
        {
            "1x768x3072": _matmul(1, 768, 3072),
            "7x384x384": _matmul(7, 384, 384),
            "77x768x3072": _matmul(77, 768, 3072),
            "512x768x3072": _matmul(512, 768, 3072),
        }
    ),
    "float32 GEMM on 16-bit packs": {
        "1x768x3072": replace(_matmul(1, 768, 3072), narrow_weights=True),
        "77x768x3072": replace(_matmul(77, 768, 3072), narrow_weights=True),
    },
    "int8 GEMM": {
        "1x768x3072": _matmul(1, 768, 3072, "int8"),
        "77x768x3072": _matmul(77, 768, 3072, "int8"),
        "LSTM steps, 1x256x1024": _recurrent("lstm", 4, 1, precision="int8"),
    },
    "integer GEMM": {
        f"{m}x768x3072": replace(_matmul(m, 768, 3072), x_dtype="uint8") for m in (1, 77)
    },
    "bfloat16 GEMM": {
        "77x768x3072": _matmul(77, 768, 3072, "bfloat16"),
        "LSTM steps, 1x256x1024": _recurrent("lstm", 4, 1, precision="bfloat16"),
    },
    "tiny GEMM": {"2000 of 4x4x4": Job("matmul", {"x": (2000, 4, 4), "y": (2000, 4, 4)})},
    "im2col": _in_a_model(
        {
            "1x1, 512 to 2048 at 7x7": _conv(7, (2048, 512, 1, 1)),
            "3x3 by 2, 512 to 512 at 14x14": _conv(14, (512, 512, 3, 3), stride=2),
        }
    ),
    "im2col in bfloat16": _in_a_model(
        {
            "1x1, 256 to 1024 at 14x14": _conv(14, (1024, 256, 1, 1), precision="bfloat16"),
            "1x1, 2048 to 512 at 7x7": _conv(7, (512, 2048, 1, 1), precision="bfloat16"),
        }
    ),
    "pointwise": {
        "16 to 88 at 40x40": _conv(40, (88, 16, 1, 1), activation="relu"),
        "200 to 32 at 32x32": _conv(32, (32, 200, 1, 1)),
        "64 to 256 at 56x56": _conv(56, (256, 64, 1, 1), activation="relu"),
    },
    "Winograd": _in_a_model(
        {
            "F(4,3), 128 to 128 at 28x28": _conv(28, (128, 128, 3, 3)),
            "F(2,3), 256 to 256 at 14x14": _conv(14, (256, 256, 3, 3)),
        }
    ),
    "depthwise": {
        "3x3, 144 at 56x56": _conv(56, (144, 1, 3, 3), 144),
        "7x7, 384 at 14x14": _conv(14, (384, 1, 7, 7), 384),
    },
}

_ROWS = (128, 768)
_X, _PAIR = {"x": _ROWS}, {"x": _ROWS, "y": _ROWS}
_LSTM = _recurrent("lstm", 4, 16)
DIRECT = {
    "elementwise": {
        "add": Job("add", _PAIR),
        "multiply by a column": Job("multiply", {"x": _ROWS, "y": (128, 1)}),
        "maximum": Job("maximum", _PAIR),
        "exp": Job("exp", _X),
        "gelu": Job("gelu", _X),
    },
    "axpy": {"dense": Job("axpy", _PAIR)},
    "reductions": {
        "sum of rows": Job("reduce_sum", _X, {"axis": (0,), "keepdims": True}),
        "maximum of each row": Job("reduce_max", _X, {"axis": (1,), "keepdims": True}),
    },
    "softmax": {"of each row": Job("softmax", _X), "logarithm": Job("log_softmax", _X)},
    "LayerNorm": {
        "rows of 32,768": Job("layer_norm", {"x": (4, 32768)}),
        "gradient": Job("layer_norm_grad", _X | {"grad_out": _ROWS, "scale": (768,)}, {}, "grad_x"),
    },
    "copies": {
        "transpose": Job("transpose", _X),
        "concat": Job("concat", _PAIR, {"axis": 1}),
        "cast from bfloat16": Job("cast", _X, {"dtype": "float32"}, x_dtype="bfloat16"),
    },
    "quantisation": {
        "quantise": Job("quantize", _X | {"out_scale": ()}),
        "dequantise": Job("dequantize", _X | {"x_scale": ()}, x_dtype="uint8"),
    },
    "pooling": {
        "maximum 3x3, 64 at 56x56": _image("max_pool", 56, 64, kernel_size=3, stride=2, padding=1),
        "average 2x2, 64 at 56x56": _image("avg_pool", 56, 64, kernel_size=2, stride=2),
    },
    "resize": {
        f"{mode} x2, 64 at 28x28": _image("resize", 28, 64, sizes=(56, 56), mode=mode)
        for mode in ("nearest", "linear")
    },
    "transposed convolution": {
        "4x4 by 2, 128 to 64 at 28x28": _transposed((28, 28), (128, 64, 4, 4), 2, 1),
        "2x2 by 2, 64 to 32 at 56x56": _transposed((56, 56), (64, 32, 2, 2), 2, 0),
        "2x2 by 2, 512 to 256 at 14x14": _transposed((14, 14), (512, 256, 2, 2), 2, 0),
        "16 by 8, 128 to 64 along 400": _transposed((400,), (128, 64, 16), 8, 4),
    },
    "recurrent": {
        "LSTM, 1 sequence": _recurrent("lstm", 4, 1),
        "LSTM, 16 sequences": _LSTM,
        "GRU, 1 sequence": _recurrent("gru", 3, 1, gate_order="zrn"),
        "LSTM's gradient, 16 sequences": Job(
            "lstm_grad", {**_LSTM.shapes, "grad_hidden": _LSTM.shapes["x"]}, {}, "grad_x"
        ),
    },
}


def run(bench: Bench) -> Section | None:
    flags = Path("/proc/cpuinfo").read_text().split()
    cpus = {cpu: caps for cpu, (flag, caps) in CPUS.items() if flag in flags}
    selected, direct = (_Table(bench, jobs) for jobs in (SELECTED, DIRECT))
    if not (selected.rows or direct.rows):
        return None
    for cpu, caps in cpus.items():
        _against_the_selector(bench, selected, cpu, caps)
        if cpu != "AMX" or "AVX-512" not in cpus:  # AMX has no float32
            _against_primitives(bench, direct, cpu, caps)
    method = METHOD
    if lacking := [cpu for cpu in CPUS if cpu not in cpus]:
        method += f"This CPU could not run the columns for {' or '.join(lacking)}."
    tables = [list(table.rows.values()) for table in (selected, direct)]
    return Section("Our kernels against oneDNN", method, tables, list(selected.targets()))


class _Table:
    def __init__(self, bench: Bench, kernels: Mapping[str, Mapping[str, Job]]) -> None:
        self.jobs = {
            (kernel, case): job
            for kernel, jobs in kernels.items()
            for case, job in jobs.items()
            if bench.selects(f"{kernel}, {case}")
        }
        self.rows: dict[tuple[str, str], Row] = {
            (kernel, case): {"Kernel": kernel, "Case": case} for kernel, case in self.jobs
        }
        self._ratios: dict[tuple[str, str], list[Ratio]] = {}

    def measure(self, bench: Bench, row: tuple[str, str], cpu: str, *workers: Worker) -> None:
        contenders = {
            name: Contender(worker.sample, (worker,))
            for name, worker in zip(("ours", "oneDNN"), workers, strict=True)
        }
        series = bench.compare(", ".join((*row, cpu)), contenders, TURN_SECONDS)
        ratio = series["oneDNN"].over(series["ours"])
        self.rows[row][cpu] = f"{ratio:.2f}x ({number(series['ours'].median)})"
        self._ratios.setdefault((row[0], cpu), []).append(ratio)

    def targets(self) -> Iterator[Target]:
        for (kernel, cpu), ratios in self._ratios.items():
            measure = f"Our {kernel} with {cpu}: speed against oneDNN, geometric mean"
            yield at_least(measure, geometric_mean(ratios), LEAST_GAIN)


def _check(job: Job, who: str, actual: np.ndarray, wanted: np.ndarray) -> None:
    is_rounded = job.attrs.get("precision", "float32") != "float32"
    tolerance = ROUNDED_TOLERANCE if is_rounded else reference.MODEL_TOLERANCE
    bound = 1 if job.op == "quantize" else tolerance * np.abs(wanted).max()  # a tie may differ
    reference.check_within(bound, who, actual.astype(np.float64), wanted.astype(np.float64))


def _against_the_selector(bench: Bench, table: _Table, cpu: str, caps: dict[str, str]) -> None:
    python = Path(sys.executable)
    with (
        Worker(python, caps | {"KERNELSERVE_BACKEND": "auto"}) as ours,
        Worker(python, caps | {"KERNELSERVE_BACKEND": "onednn"}) as theirs,
    ):
        for row, job in table.jobs.items():
            job = replace(job, threads=bench.options.threads)
            wanted = theirs.call(f"{OURS}:answer", job)
            own, other = (
                worker.tune(f"{OURS}:variants", job, wanted, 0, partial(_check, job))
                for worker in (ours, theirs)
            )
            if own == other:
                is_ours = (own or "").startswith("kernelserve")
                table.rows[row][cpu] = "only ours is exact" if is_ours else "oneDNN runs"
            else:
                table.measure(bench, row, cpu, ours, theirs)


def _against_primitives(bench: Bench, table: _Table, cpu: str, caps: dict[str, str]) -> None:
    python, env = Path(sys.executable), caps | {"OMP_NUM_THREADS": "1"}
    with Worker(python, env) as ours, Worker(python, env) as theirs:
        for row, job in table.jobs.items():
            wanted, check = ours.call(f"{OURS}:answer", job), partial(_check, job)
            own = ours.tune(f"{OURS}:variants", job, wanted, 0, check)
            name = theirs.tune(f"{ONEDNN}:variants", (job, wanted), wanted, 0, check)
            table.measure(bench, row, cpu, ours, theirs)
            # oneDNN calls its recurrent layers `ref` even where they generate code.
            notes = (
                ["reference kernel"]
                if (name or "").startswith("ref") and row[0] != "recurrent"
                else []
            )
            if own == name:
                notes.append("oneDNN runs")
            table.rows[row][cpu] = ", ".join(
                [table.rows[row][cpu], *notes, *_faults(job, ours, theirs)]
            )


def _faults(job: Job, ours: Worker, theirs: Worker) -> Iterator[str]:
    """Where oneDNN's primitive is wrong and ours is right."""

    def answers(job: Job) -> tuple[np.ndarray, np.ndarray]:
        own = ours.call(f"{OURS}:answer", job)
        return own, theirs.call(f"{ONEDNN}:answer", job, own)

    if job.op == "quantize":
        ties = replace(job, edge="ties")
        own, other = answers(ties)
        wanted = np.rint(ties.arrays()["x"] / SCALE)
        if (own == wanted).all() and (other != wanted).any():
            yield "misrounds ties"
    elif job.x_dtype != "uint8":
        own, other = answers(replace(job, edge="nan"))
        if (np.isnan(own) & ~np.isnan(other)).any():
            yield "loses NaN"
    if job.op == "gelu":
        tail = replace(job, edge="tail")
        wanted = np.vectorize(lambda x: x / 2 * math.erfc(-x / math.sqrt(2)))(tail.arrays()["x"])
        own_error, other_error = (np.abs(each / wanted - 1).max() for each in answers(tail))
        if own_error < 0.01 and other_error > 0.5:
            yield "loses the negative tail"
    if job.op.startswith("layer_norm"):
        own, other = answers(replace(job, edge="constant"))
        if other.any() and not own.any():
            yield "not 0 on constant rows"
