"""The Open Inference Protocol's statistics extension, as Triton defines it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kernelserve.api.metrics.usage import Subject
from kernelserve.api.service import Service

from .metadata import find_model, version_of, versions_of

# Our phases, under Triton's names.
_PHASES = {
    "compute_input": ("decode", "prepare"),
    "compute_infer": ("compute",),
    "compute_output": ("encode",),
}


def of_models(service: Service, names: Iterable[str], version: str = "") -> dict[str, Any]:
    entries = [
        _entry(service, name, n) for name in names for n in versions_of(service, name, version)
    ]
    return {"model_stats": entries}


def _entry(service: Service, name: str, version: str) -> dict[str, Any]:
    model = find_model(service, name, version)
    subject = Subject("model" if model else "operator", name)
    totals = service.usage.of(service.usage.resolved(subject, version))
    batches = sorted(totals.by_batch_size.items())
    calls = sum(times.count for _, times in batches)
    # Each call reports its whole batch's time. Round up, since a batch's failed calls are missing.
    runs = {size: -(-times.count // size) for size, times in batches}

    def of_calls(*phases: str) -> dict[str, int]:
        return {"count": calls, "ns": sum(times.of(*phases) for _, times in batches)}

    return {
        "name": name,
        "version": version_of(model),
        "last_inference": int(totals.last_call * 1000),
        "inference_count": calls,
        "execution_count": sum(runs.values()),
        "inference_stats": {
            "success": of_calls("total"),
            "fail": {"count": totals.failures, "ns": totals.failure_ns},
            "queue": of_calls("queue"),
            **{key: of_calls(*phases) for key, phases in _PHASES.items()},
            **{key: {"count": 0, "ns": 0} for key in ("cache_hit", "cache_miss")},  # of replies
        },
        "batch_stats": [
            {
                "batch_size": size,
                **{
                    key: {"count": runs[size], "ns": times.of(*phases) * runs[size] // times.count}
                    for key, phases in _PHASES.items()
                },
            }
            for size, times in batches
        ],
    }
