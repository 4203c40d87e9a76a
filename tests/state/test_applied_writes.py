"""The bounds on idempotency records, tried without a server so that there can be many."""

import json
import tracemalloc

import pytest

from kernelserve.errors import ServiceError
from kernelserve.messages import Caller, Reports, Result
from kernelserve.state import idempotency
from kernelserve.state.idempotency import AppliedWrites
from kernelserve_client._values import Tensor

NAMES = [f"{n:0128}" for n in range(400)]
RAN = Reports(("sgd",), "", "hit", [0.0])


def caller(step):
    return Caller(idempotency_key=f"{step:0255}", fingerprint=f"POST /v1/run {step}")


def stamps(step, names):
    """Every other variable is only read."""
    return {name: {"epoch": 2**50 + n, "version": n + n % 2 * step} for n, name in enumerate(names)}


def note(applied, step, names, output_bytes=None):
    outputs = {}
    if output_bytes:
        outputs["y"] = Tensor("uint8", (output_bytes,), memoryview(bytes(output_bytes)))
    applied.note_result(caller(step), Result(outputs, RAN, stamps(step, names), 0, 0))


def restarted(applied):
    restored = AppliedWrites()
    restored.restore(json.loads(json.dumps(applied.export())))
    return restored


def test_the_promised_keys_are_remembered_with_their_versions():
    applied = AppliedWrites()
    for step in range(65_537):
        note(applied, step, NAMES[:4])
    for each, oldest in ((applied, 1), (restarted(applied), 65_537 - 4096)):
        assert each.replay(caller(oldest - 1)) is None
        assert each.replay(caller(oldest)).variables == stamps(oldest, NAMES[:4])


def test_a_step_on_many_variables_takes_little_room():
    applied = AppliedWrites()
    for step in range(1000):
        note(applied, step, NAMES)
    assert len(json.dumps(applied.export())) < 1000 * 250
    assert restarted(applied).replay(caller(500)).variables == stamps(500, NAMES)


def test_when_no_two_steps_are_alike_old_versions_go_but_not_their_keys(monkeypatch):
    monkeypatch.setattr(idempotency, "_MOST_DETAIL_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        applied = AppliedWrites(max_output_bytes=0)
        applied.note(caller(-1), {"created": True})
        applied.note(caller(-2), {})
        for step in range(200):
            note(applied, step, NAMES[step:])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 1.2 * (1 << 20)
    for each in (applied, restarted(applied)):
        assert each.replay(caller(0)).variables == {}
        assert each.replay(caller(199)).variables == stamps(199, NAMES[199:])
        assert each.summary(caller(-2)) == {}
        with pytest.raises(ServiceError, match="applied before"):
            each.summary(caller(-1))


def test_outputs_are_kept_within_their_bound():
    applied = AppliedWrites(max_output_bytes=250_000)
    for step, size in enumerate([100_000, 100_000, 100_000, 300_000]):
        note(applied, step, NAMES[:2], size)
    for step in (1, 2):
        assert len(applied.replay(caller(step)).outputs["y"].data) == 100_000
    for step in (0, 3):
        with pytest.raises(ServiceError, match="no longer kept") as raised:
            applied.replay(caller(step))
        assert raised.value.details == {"variables": stamps(step, NAMES[:2])}
