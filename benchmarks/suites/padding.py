"""A padded batch with `skip_padding`, against the peers and the same server without it."""

from functools import partial

import numpy as np

from benchmarks.bench import OURS, Bench, contender
from benchmarks.models import MODELS, WORD_IDS
from benchmarks.reference import check_model
from benchmarks.report import Panel, Results, Section, at_least, times, timings
from benchmarks.whole_models import (
    ONNXRUNTIME,
    VARIANTS,
    job_of,
    right_answers,
    round_trip,
    speed,
    start_peers,
)

METHOD = """
    One batch for MiniLM, padded to its longest row, in milliseconds. kernelserve's time is the
    SDK's whole round trip, once each length has its plan, and the peers run in process. The batch
    with no padding shows what the option costs when there is nothing to skip. ResNet-50 and the
    tagger have no mask.
"""
MINILM = MODELS["minilm"]
SKIPPING = f"{OURS}, skip_padding"
BATCHES = {
    "16 rows of 8 to 128 tokens": np.random.default_rng(0).permutation(range(8, 129, 8)),
    "16 rows of 32 tokens": np.full(16, 32),
}
GOAL = 1.6
TURN_SECONDS, MOST_ROUNDS = 0.3, 5
MILLISECOND = 1000


def run(bench: Bench) -> Section | None:
    if not (selected := {row: each for row, each in BATCHES.items() if bench.selects(row)}):
        return None
    peers, server = start_peers(bench), bench.serve("--models", MINILM.file().parent)
    skipping = server.client.load(MINILM.file(), skip_padding="attention_mask")
    charted: Results = {}
    rows, targets = [], []
    for row, lengths in selected.items():
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        full = MINILM.inputs(*mask.shape)
        words = np.random.default_rng(1).integers(*WORD_IDS, mask.shape)
        inputs = full | {"input_ids": words * mask, "attention_mask": mask}
        (wanted,) = right_answers(bench, peers[ONNXRUNTIME], MINILM, [inputs])
        ours = {SKIPPING: (skipping.name, wanted * mask[..., None]), OURS: (MINILM.name, wanted)}
        contenders = {}
        for name, (model, right) in ours.items():
            timed = round_trip(server, model, inputs)
            check_model(name, timed()[1], right)
            contenders[name] = contender(timed, server)
        if not mask.all():
            tuned = partial(bench.tuned, job=job_of(bench, MINILM, inputs), wanted=wanted)
            contenders |= {
                n: tuned(VARIANTS[n], worker=w, check=check_model) for n, w in peers.items()
            }
        series = bench.compare(row, contenders, TURN_SECONDS, MOST_ROUNDS)
        gain = series[OURS].over(series[SKIPPING])
        rows.append({"Batch": row, **timings(series, MILLISECOND), "Gain": times(gain)})
        if not mask.all():
            rows[-1]["Against the faster peer"] = times(found := speed(series, SKIPPING))
            targets.append(at_least(f"skip_padding: against the faster peer, {row}", found, GOAL))
            charted[f"minilm, {row}"] = series
    return Section("Skipping padding", METHOD, [rows], targets, Panel("A padded batch", charted))
