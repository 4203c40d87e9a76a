"""Models and operators as the Open Inference Protocol describes them."""

from __future__ import annotations

from typing import Any

from kernelserve.api.service import Service
from kernelserve.errors import ServiceError, unknown_name
from kernelserve.models.served import ONLY_VERSION, PIN, pinned
from kernelserve.ops import OPERATORS
from kernelserve.wire import CONSTANT_PREFIX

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
_Tensors = list[dict[str, Any]]


def engine_name(name: str, version: str) -> str:
    """What the engine calls this version. An upload has only one."""
    return pinned(name, version) if version and not name.startswith(CONSTANT_PREFIX) else name


def find_model(service: Service, name: str, version: str) -> dict[str, Any] | None:
    """The model of this name, or None for an operator. A model hides an operator even while it is
    not served. An empty version is the highest that is served."""
    engine = service.engine
    try:
        model = engine.model(engine_name(name, version))
    except ServiceError as error:
        if why := engine.repository.failed_versions(name).get(version):
            message = f"version {version} of {name!r} is not served: {why}"
            raise ServiceError(error.code, message, **error.details) from None
        if name.startswith(CONSTANT_PREFIX) or name.partition(PIN)[0] in engine.registry.served:
            raise
        if why := engine.repository.absence(name):
            raise ServiceError("model_not_found", f"model {name!r} is not served: {why}") from None
        if name not in OPERATORS:
            known = [*engine.registry.served, *OPERATORS]
            raise unknown_name("model_not_found", "model", name, known) from None
        model = None
    if version and version != (served := version_of(model)):
        raise ServiceError("model_not_found", f"{name} has version {served}, not {version[:40]!r}")
    return model


def version_of(model: dict[str, Any] | None) -> str:
    return model.get("version", ONLY_VERSION) if model else ONLY_VERSION


def versions_of(service: Service, name: str, version: str) -> list[str]:
    """The version that is asked for, or else all that are served."""
    one = version_of(find_model(service, name, version))
    return [one] if version else service.engine.registry.version_numbers(name) or [one]


def metadata(service: Service, name: str, version: str) -> dict[str, Any]:
    model = find_model(service, name, version)
    inputs, outputs = _signature(model, name)
    for entry in inputs:
        entry.pop("optional", None)
    return {
        "name": name,
        "versions": versions_of(service, name, version),
        "platform": _PLATFORM,
        "inputs": inputs,
        "outputs": outputs,
    }


def config(service: Service, name: str, version: str) -> dict[str, Any]:
    """The part of Triton's model configuration that applies here."""
    inputs, outputs = _signature(find_model(service, name, version), name)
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


def _signature(model: dict[str, Any] | None, name: str) -> tuple[_Tensors, _Tensors]:
    """The inputs and outputs of the model or, without one, of the operator of this name."""
    if model:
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
    """The protocol cannot say "any dtype" or "any rank", so those are shown as FP32 and [-1]."""
    sizes = [-1] if shape is None else [size if isinstance(size, int) else -1 for size in shape]
    return {"name": name, "datatype": DATATYPES[dtype or "float32"], "shape": sizes}
