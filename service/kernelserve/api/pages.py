"""The pages that a browser opens: the status page, and the one around the OpenAPI document."""

from __future__ import annotations

import asyncio
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jinja2
import numpy as np
from pydantic import ByteSize

from kernelserve import __version__
from kernelserve.runtime import ports
from kernelserve.runtime.samples import sample_inputs

from . import examples
from .metrics import PHASES
from .openapi import OPEN_TAGS
from .request import Reply, Request
from .service import Service
from .usage import Subject, Usage

_HTML = b"text/html; charset=utf-8"
_NO_SCRIPTS = b"default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_SUBJECTS = 12
_MOST_OPERATORS = 6


class _Gauge(NamedTuple):
    name: str
    used: int
    limit: int
    note: str


class _Calls(NamedTuple):
    """The recent ones of one subject. Times are in microseconds."""

    subject: Subject
    number: int
    median: float
    p90: float
    phases: dict[str, float]  # their means
    operators: dict[str, float]  # in the last call


async def status(request: Request) -> Reply:
    service = request.service
    engine, settings = service.engine, service.settings
    served, info = engine.repository.served, engine.info()
    samples = await asyncio.to_thread(lambda: [sample_inputs(each) for each in served.values()])

    def curl(path: str, inputs: Mapping[str, Any]) -> str:
        return examples.curl(_own_url(request) + path, inputs, needs_key=bool(settings.api_key))

    page = _render(
        "status.html",
        version=__version__,
        phase=service.phase.name.lower(),
        models=[
            (model.description, curl(f"/v1/models/{name}", inputs))
            for (name, model), inputs in zip(served.items(), samples, strict=True)
        ],
        problems=engine.repository.problems,
        operator_call=curl("/v1/ops/add", {"x": [[1, 2], [3, 4]], "y": [10, 20]}),
        info=info,
        slow=list(_slow_here(info)),
        queue=_Gauge("Queue", engine.queue_depth, settings.max_queue, "calls waiting"),
        cache=engine.cache_stats(),
        memory=_memory(service),
        phases=PHASES[:-1],
        recent=_recent(service.usage),
    )
    headers = (b"content-security-policy", _NO_SCRIPTS), (b"cache-control", b"no-store")
    return Reply(_HTML, [page], *headers)


def docs() -> Reply:
    return Reply(_HTML, [_render("docs.html", open_tags=OPEN_TAGS)])


def _own_url(request: Request) -> str:
    """As the browser reached it, which may be through a proxy that ends TLS."""
    is_tls = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    return f"{'https' if is_tls else 'http'}://{request.url.netloc}"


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
        yield "Without AVX-512 VNNI, exact int8 products gain little on float32."


def _memory(service: Service) -> list[_Gauge]:
    settings, engine, in_flight = service.settings, service.engine, service.in_flight
    cache, store = engine.cache_stats(), engine.store_stats()
    tensors = f"constants: {store['constants']}, variables: {store['variables']}"
    contents = {model.content for model in engine.repository.served.values()}
    weights, total = sum(each.weight_bytes for each in contents), settings.max_memory or 0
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
    """Those that took the most time in all come first."""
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
        "port": lambda port: ports.text(port["dtype"], port["shape"]),
        "bytes": lambda count: ByteSize(count).human_readable(separator=" "),
        "time": lambda us: f"{us:.0f} µs" if us < 1000 else f"{us / 1000:,.1f} ms",
    }
    return templates
