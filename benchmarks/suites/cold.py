"""A shape's first call on a new server, against its later calls."""

from benchmarks import reference
from benchmarks.bench import Bench
from benchmarks.report import Section, number, times, timings
from benchmarks.timing import Series

METHOD = """
    The server's `total_us`, with a new server for every round. It has answered one unrelated call
    and holds the weights, but has built no plan and packed nothing. Preparing is the median
    `prepare_us` of the cold calls.
"""
WARM_CALLS = 10


def run(bench: Bench) -> Section | None:
    if not (selected := bench.cases("roundtrip")):
        return None
    arrays = {case.name: case.arrays() for case in selected}
    wanted = {case.name: reference.expected(case.op, arrays[case.name]) for case in selected}
    results = {case.name: (Series(), Series(), Series()) for case in selected}
    for _ in range(bench.options.rounds):
        with bench.new_server() as server:
            server.client.call("relu", {"x": [1.0]})
            for case in selected:
                inputs = server.resident(arrays[case.name], case.weights)
                phases = []
                for call in range(1 + WARM_CALLS):
                    result = server.client.call(case.op, inputs, case.attrs, [case.output])
                    phases.append(result.timing)
                    if call in (0, WARM_CALLS):
                        reference.check(case.name, result[case.output], wanted[case.name])
                cold, preparing, warm = results[case.name]
                cold.rounds.append([phases[0].total_us])
                preparing.rounds.append([phases[0].prepare_us])
                warm.rounds.append([timing.total_us for timing in phases[1:]])
    rows = [
        {
            "Workload": name,
            **timings({"Cold": cold, "Warm": warm}),
            "Ratio": times(cold.over(warm)),
            "Preparing": number(preparing.median),
        }
        for name, (cold, preparing, warm) in results.items()
    ]
    return Section("Cold against warm", METHOD, [rows])
