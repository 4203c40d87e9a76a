"""A bfloat16 product against float32, as this CPU runs it and as one without bfloat16 would."""

from dataclasses import replace

from benchmarks import reference
from benchmarks.bench import Bench, Contender, checked
from benchmarks.cases import Case, cases
from benchmarks.report import Section, at_most, times, timings
from benchmarks.server import Server

METHOD = """
    `compute_us` with resident inputs. The AVX2 row runs both dtypes on a server started with
    `ONEDNN_MAX_CPU_ISA=AVX2 KERNELSERVE_ISA=avx2`, where oneDNN has no bfloat16 product and the
    operands are widened to float32.
"""
CPUS = {"this CPU": {}, "AVX2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "KERNELSERVE_ISA": "avx2"}}
TURN_SECONDS = 0.2


def run(bench: Bench) -> Section | None:
    rows, targets = [], []
    for case in cases("bfloat16"):
        for cpu, env in CPUS.items():
            if not bench.selects(name := f"{case.name}, {cpu}"):
                continue
            server = bench.serve(env=env)
            native = server.client.info()["native_bfloat16"]
            contenders = {
                dtype: _contender(server, replace(case, dtype=dtype))
                for dtype in ("float32", "bfloat16")
            }
            series = bench.compare(name, contenders, TURN_SECONDS)
            ratio = series["bfloat16"].over(series["float32"])
            path = "native" if native else "widened"
            rows.append({"Product": name, "Path": path, **timings(series), "Ratio": times(ratio)})
            if not native:
                targets.append(
                    at_most(f"Widened bfloat16: time against float32, {cpu}", ratio, 1.3)
                )
    return Section("bfloat16 against float32", METHOD, [rows], targets) if rows else None


def _contender(server: Server, case: Case) -> Contender:
    arrays = case.arrays()
    timed = server.compute_time(case.op, server.resident(arrays))
    return checked(case.name, timed, reference.expected(case.op, arrays), server, dtype=case.dtype)
