"""The pages that a browser opens: the status page, and the one around the OpenAPI document."""

from __future__ import annotations

import asyncio
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter_ns
from typing import Any, NamedTuple

import jinja2
import numpy as np
from pydantic import ByteSize

from kernelserve import __version__
from kernelserve.api.http.request import Reply, Request
from kernelserve.api.metrics.usage import PHASES, Subject, Usage
from kernelserve.api.service import Service
from kernelserve.models import signature
from kernelserve.models.served import PIN, ServedModel

from . import examples
from .openapi import OPEN_TAGS

_HTML = b"text/html; charset=utf-8"
_NO_SCRIPTS = b"default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_SUBJECTS = 12
_MOST_OPERATORS = 6
_MOST_UPLOADS = 200
_MOST_UNDER_WAY = 20


class _Gauge(NamedTuple):
    name: str
    used: int
    limit: int
    note: str


class _Calls(NamedTuple):
    """The recent calls of one model or operator. Times are in microseconds."""

    subject: Subject
    number: int
    median: float
    p90: float
    phases: dict[str, float]  # their means
    operators: dict[str, float]  # in the last call


async def status(request: Request) -> Reply:
    service = request.service
    engine, settings = service.engine, service.settings
    served, uploads, info = engine.registry.served, engine.registry.uploads(), engine.info

    def with_commands(models: Iterable[ServedModel]) -> list[tuple[dict[str, Any], list[str]]]:
        calls = ((each, examples.usual_calls(each, settings)) for each in models)
        return [(service.describe(m), [examples.curl(request, x) for x in xs]) for m, xs in calls]

    models = await asyncio.to_thread(with_commands, served.values())
    recent_uploads = await asyncio.to_thread(with_commands, uploads[: examples.MOST_UPLOADS])
    addition = examples.Example("/v1/ops/add", {}, {"x": [[1, 2], [3, 4]], "y": [10, 20]})
    sequences, generations = engine.under_way()
    page = _render(
        "status.html",
        version=__version__,
        phase=service.phase.name.lower(),
        needs_key=bool(settings.api_key),
        failures=[
            (name, problem, engine.registry.versions.get(name, ()))
            for name, problem in sorted(engine.repository.problems.items())
        ],
        models=models,
        operator_call=examples.curl(request, addition),
        uploads=recent_uploads,
        older_uploads=[each.name for each in uploads[examples.MOST_UPLOADS : _MOST_UPLOADS]],
        upload_count=len(uploads),
        sequences=sequences,
        generations=generations,
        most_under_way=_MOST_UNDER_WAY,
        now_ns=perf_counter_ns(),
        usage=service.usage,
        info=info,
        slow=list(_slow_here(info)),
        queue=_Gauge("Queue", engine.scheduler.depth, settings.max_queue, "calls waiting"),
        cache=engine.cache.stats(),
        memory=_memory(service),
        phases=PHASES[:-1],
        recent=_recent(service.usage),
    )
    headers = (b"content-security-policy", _NO_SCRIPTS), (b"cache-control", b"no-store")
    return Reply(_HTML, [page], *headers)


async def docs(request: Request) -> Reply:
    return Reply(_HTML, [_render("docs.html", open_tags=OPEN_TAGS)])


def _slow_here(info: Mapping[str, object]) -> Iterator[str]:
    if info["reference_kernels"]:
        yield "Off x86-64, oneDNN multiplies some matrices with reference code, which is slow."
    elif info["loops"] == "baseline":
        yield "Without AVX2, every kernel is slow."
    elif info["loops"] == "avx2":
        yield "Without AVX-512, kernels work on vectors of half the width."
    if not info["native_bfloat16"]:
        yield "bfloat16 is widened to float32, so it is no faster."
    if not info["vnni"]:
        yield "Without AVX-512 VNNI, exact int8 matmuls are at most twice as fast as float32."


def _memory(service: Service) -> list[_Gauge]:
    settings, engine, in_flight = service.settings, service.engine, service.in_flight
    cache, store = engine.cache.stats(), engine.store.stats()
    tensors = f"constants: {store['constants']}, variables: {store['variables']}"
    weights, total = engine.registry.weight_bytes, settings.max_memory or 0
    return [
        _Gauge("Process", service.metrics.resident_bytes(), total, "resident"),
        _Gauge("Models", weights, total, "their weights"),
        _Gauge("Store", store["bytes"], store["max_bytes"], tensors),
        _Gauge(
            "Packed weights",
            cache["packed_bytes"],
            settings.pack_bytes,
            "of constants, variables and programs",
        ),
        _Gauge("Plans", cache["bytes"], cache["max_bytes"], ""),
        _Gauge("Bodies and replies", in_flight.total, in_flight.limit, ""),
    ]


def _recent(usage: Usage) -> list[_Calls]:
    """The recent calls by subject, with the largest total time first."""
    by_subject: dict[Subject, list[tuple[int, ...]]] = {}
    for subject, phases in usage.recent:
        by_subject.setdefault(subject, []).append(phases)
    rows = []
    for subject, calls in by_subject.items():
        times = np.array(calls) / 1e3
        means = dict(zip(PHASES[:-1], times.mean(axis=0).tolist(), strict=False))
        median, p90 = np.percentile(times[:, -1], [50, 90]).tolist()
        rows.append(_Calls(subject, len(calls), median, p90, means, _operators(usage, subject)))
    rows.sort(key=lambda row: -row.number * sum(row.phases.values()))
    return rows[:_MOST_SUBJECTS]


def _operators(usage: Usage, subject: Subject) -> dict[str, float]:
    times = Counter[str]()
    if (kernels := usage.of(subject).last_kernels) and subject.kind != "operator":
        for op, microseconds in zip(kernels.ops, kernels.compute_us, strict=False):
            times.update({op: microseconds})
    ranked = times.most_common()
    others = sum(each for _, each in ranked[_MOST_OPERATORS:])
    return dict(ranked[:_MOST_OPERATORS]) | ({"others": others} if others else {})


def _render(template: str, **values: object) -> bytes:
    return _templates().get_template(template).render(values).encode(errors="replace")


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "port": lambda port: signature.text(port["dtype"], port["shape"]),
        "unpinned": lambda name: name.partition(PIN)[0],
        "bytes": lambda count: ByteSize(count).human_readable(separator=" "),
        "time": lambda us: f"{us:.0f} µs" if us < 1000 else f"{us / 1000:,.1f} ms",
    }
    return templates
