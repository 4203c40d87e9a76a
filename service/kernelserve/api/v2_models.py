"""Models and operators as the Open Inference Protocol describes them."""

from __future__ import annotations

from typing import Any

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.ops import OPERATORS
from kernelserve.wire import CONSTANT_PREFIX

from .service import Service

VERSION = "1"
DATATYPES = {
    "float32": "FP32",
    "bfloat16": "BF16",
    "float16": "FP16",
    "float64": "FP64",
    "int8": "INT8",
    "uint8": "UINT8",
    "int32": "INT32",
    "int64": "INT64",
    "bool": "BOOL",
}
_PLATFORM = "kernelserve"


def find_model(service: Service, name: str, version: str) -> dict[str, Any] | None:
    """The model of this name, which hides an operator's, or None for an operator. An empty
    version is whichever is served."""
    try:
        model = service.engine.model(name)
    except ServiceError:
        if name.startswith(CONSTANT_PREFIX):
            raise
        if name not in OPERATORS:
            known = [*service.models, *OPERATORS]
            raise unknown_name("model_not_found", "model", name, known) from None
        model = None
    if version not in ("", served := version_of(model)):
        raise ServiceError("model_not_found", f"{name} has version {served}, not {version[:40]!r}")
    return model


def version_of(model: dict[str, Any] | None) -> str:
    return model.get("version", VERSION) if model else VERSION


def metadata(service: Service, name: str, version: str) -> dict[str, Any]:
    inputs, outputs = _signature(service, name, version)
    for entry in inputs:
        entry.pop("optional", None)
    return {
        "name": name,
        "versions": [version_of(find_model(service, name, version))],
        "platform": _PLATFORM,
        "inputs": inputs,
        "outputs": outputs,
    }


def config(service: Service, name: str, version: str) -> dict[str, Any]:
    """The part of Triton's model configuration that applies here."""
    inputs, outputs = _signature(service, name, version)
    for entry in inputs + outputs:
        entry.update(data_type=f"TYPE_{entry.pop('datatype')}", dims=entry.pop("shape"))
    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": 0,  # no dimension is implied
        "input": inputs,
        "output": outputs,
    }


def _signature(
    service: Service, name: str, version: str
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    if model := find_model(service, name, version):
        inputs, outputs = (
            [_tensor(key, each["dtype"], each["shape"]) for key, each in model[side].items()]
            for side in ("inputs", "outputs")
        )
        return inputs, outputs
    operator = OPERATORS[name]
    inputs = [
        _tensor(each.name + "_0" * each.many, "int64" if each.indices else None, None)
        | {"optional": each.optional}
        for each in operator.inputs
    ]
    return inputs, [_tensor(each.name + "_0" * each.many, None, None) for each in operator.outputs]


def _tensor(name: str, dtype: str | None, shape: list[int | str] | None) -> dict[str, Any]:
    """The protocol cannot say "any dtype" or "any rank", so those get the usual case."""
    sizes = [-1] if shape is None else [size if isinstance(size, int) else -1 for size in shape]
    return {"name": name, "datatype": DATATYPES[dtype or "float32"], "shape": sizes}
