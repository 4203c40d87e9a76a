"""An LSTM over sequences of many lengths, against an even batch with as many steps."""

import numpy as np

from benchmarks import reference
from benchmarks.bench import Bench, Contender, checked
from benchmarks.cases import Arrays
from benchmarks.report import Section, at_most, times, timings
from benchmarks.server import Server

SEQUENCES, SHORTEST, LONGEST = 32, 5, 100
METHOD = f"""
    `compute_us` with resident inputs. The ragged batch has {SEQUENCES} lengths spread from
    {SHORTEST} to {LONGEST}, shuffled. The even batch divides the same packed steps among as many
    sequences, whose lengths differ by at most one.
"""
TURN_SECONDS = 0.3


def run(bench: Bench) -> Section | None:
    if not (selected := bench.cases("ragged")):
        return None
    server = bench.serve()
    spread = np.linspace(SHORTEST, LONGEST, SEQUENCES).round().astype(np.int64)
    ragged = np.random.default_rng(0).permutation(spread)
    even = np.array([len(part) for part in np.array_split(range(ragged.sum()), SEQUENCES)])

    rows, targets = [], []
    for case in selected:
        arrays = case.arrays()
        contenders = {
            "Ragged": _contender(server, arrays, ragged),
            "Even": _contender(server, arrays, even),
        }
        series = bench.compare(case.name, contenders, TURN_SECONDS)
        ratio = series["Ragged"].over(series["Even"])
        rows.append({"Steps and width": case.name, **timings(series), "Ratio": times(ratio)})
        targets.append(at_most("Ragged LSTM: time against an even batch", ratio, 1.25))
    return Section("Ragged LSTM", METHOD, [rows], targets)


def _contender(server: Server, arrays: Arrays, lengths: np.ndarray) -> Contender:
    sequences = np.split(arrays["x"], lengths.cumsum()[:-1])
    wanted = np.concatenate([reference.expected("lstm", arrays | {"x": x}) for x in sequences])
    inputs = server.resident(arrays) | {"lengths": lengths}
    return checked("lstm", server.compute_time("lstm", inputs, output="hidden"), wanted, server)
