"""The server's peak memory for a large request."""

from benchmarks import reference
from benchmarks.bench import Bench
from benchmarks.cases import Case
from benchmarks.report import Section, at_most, times

METHOD = """
    The rise in the server's peak resident memory (`VmHWM`) over three such calls in a row, from
    its resident memory after one call with a few rows. Each workload gets a new server. Sizes are
    in MiB.
"""
MIB = 1 << 20
CALLS = 3
FEW_ROWS = 8


def run(bench: Bench) -> Section | None:
    if not (selected := bench.cases("memory")):
        return None
    rows, ratios = [], {}
    for case in selected:
        sent, received, rise = _measure(bench, case)
        ratios[case.name] = ratio = rise / (sent + received)
        sizes = {"Input": sent, "Output": received, "Peak rise": rise}
        cells = {name: f"{size / MIB:.1f}" for name, size in sizes.items()}
        rows.append({"Workload": case.name, **cells, "Against input plus output": times(ratio)})
    worst = max(ratios, key=ratios.__getitem__)
    target = at_most(f"Peak memory against input plus output, worst: {worst}", ratios[worst], 1.15)
    return Section("Memory for a 128 MiB request", METHOD, [rows], [target])


def _measure(bench: Bench, case: Case) -> tuple[int, int, int]:
    """The bytes sent, the bytes received and the rise in the peak."""
    arrays = case.arrays()
    few_rows = {name: arrays[name][:FEW_ROWS] for name in case.inputs}
    with bench.new_server() as server:
        inputs = server.resident(arrays, case.weights)
        server.client.call(case.op, inputs | few_rows)
        before = server.memory()
        for _ in range(CALLS):
            out = server.client.call(case.op, inputs, case.attrs, [case.output])[case.output]
        rise = server.memory("VmHWM") - before
    wanted = reference.expected(case.op, arrays | few_rows)
    reference.check(case.name, out[:FEW_ROWS], wanted, case.dtype)
    return sum(arrays[name].nbytes for name in case.inputs), out.nbytes, rise
