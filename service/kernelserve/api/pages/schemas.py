"""JSON Schemas of the bodies, for the OpenAPI document."""

from __future__ import annotations

import json
from typing import Any, get_args

from kernelserve.api.metrics.usage import PHASES
from kernelserve.api.v2.metadata import DATATYPES
from kernelserve.formats.options import Precision
from kernelserve.formats.program import Program
from kernelserve.ir.operator import Operator
from kernelserve.ir.schema import Attr, Input
from kernelserve.wire import ITEM_SIZES, NON_FINITE

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
_INTEGER: Schema = {"type": "integer"}
_SIZE: Schema = {"type": "integer", "minimum": 0}
_NUMBER: Schema = {"type": "number"}
_FLAG: Schema = {"type": "boolean"}
_DTYPE: Schema = {"type": "string", "enum": list(ITEM_SIZES)}


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def record(properties: dict[str, Schema], *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _closed(properties: dict[str, Schema], *required: str) -> Schema:
    return record(properties, *required) | {"additionalProperties": False}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _either(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}


_ELEMENT = _either(_NUMBER, {"type": "boolean"}, {"type": "string", "enum": list(NON_FINITE)})
_ELEMENTS = _list(_either(_ELEMENT, _list({})))
_DIMS = _list(_either(_INTEGER, STRING))
_DENSE = (named("Tensor"), named("Ref"), _ELEMENT, _ELEMENTS)
_ATTRIBUTES = {
    "flag": {"type": "boolean"},
    "int": _INTEGER,
    "number": _NUMBER,
    "scale": _either(_NUMBER, _list(_NUMBER)),
    "choice": STRING,
    "dtype": _DTYPE,
    "axes": _either(_INTEGER, _list(_INTEGER)),
    "dims": _DIMS,
    "padding": _either(_INTEGER, _list(_INTEGER), STRING),
}
_V2_TENSOR = {
    "name": STRING,
    "datatype": {"type": "string", "enum": list(DATATYPES.values())},
    "shape": _list(_SIZE),
    "data": _ELEMENTS,
    "parameters": {"type": "object"},
}
OPTIONS: dict[str, Schema] = {
    "precision": STRING | {"enum": list(get_args(Precision))},
    "skip_padding": STRING | {"description": "The name of a [batch, length] mask input"},
    "state": _either(_map(STRING), STRING)
    | {"description": "For each input that is state, the output that follows it. JSON in a URL."},
}
_UPLOAD = _either(named("Program"), named("OnnxFiles"))
_ANY_CALL = {"profile": {"type": "boolean"}, "models": _list(_UPLOAD)}
_SEQUENCE = _closed(
    {"id": _either(STRING, _SIZE), "start": _FLAG, "end": _FLAG, "step": _SIZE}, "id"
)
_TIMING = record({f"{phase}_us": _NUMBER for phase in PHASES}, "total_us")


def _program_schemas() -> dict[str, Schema]:
    """A program's schemas from pydantic, with each `x-schema` placeholder filled in."""
    marked = {
        "Value": named("Value"),
        "StepInput": _either(STRING, _list(_either(STRING, named("Value"))), named("Value")),
        "DType": _DTYPE,
        "Dimension": _either(_SIZE, STRING),
    }

    def unmark(node: Schema) -> Schema:
        return marked.get(node.pop("x-schema", ""), {}) | node

    program = Program.model_json_schema(ref_template=named("{model}")["$ref"])
    program = json.loads(json.dumps(program), object_hook=unmark)
    parts = program.pop("$defs")
    run = program | {"title": "Run", "properties": program["properties"] | _ANY_CALL}
    stored = program | {"properties": program["properties"] | OPTIONS}
    return {**parts, "Program": stored, "Run": run}


def _call(inputs: Schema, attrs: Schema, output: Schema, *required: str) -> Schema:
    body = {"inputs": inputs, "attrs": attrs, "outputs": _list(output), "profile": _FLAG}
    return _closed(body, "inputs", *required)


COMPONENTS: dict[str, Schema] = {
    "Tensor": record({"dtype": _DTYPE, "shape": _list(_SIZE), "data": _ELEMENTS}, "dtype", "data")
    | {"description": "Row-major. In msgpack, data may be little-endian binary."},
    "Ref": _closed({"ref": STRING, "tensor": named("Tensor"), "epoch": _SIZE}, "ref")
    | {"description": "A resident tensor"},
    "Sparse": _closed(
        {"rows": _either(*_DENSE), "values": _either(*_DENSE), "height": _SIZE},
        *("rows", "values", "height"),
    )
    | {"description": "Some rows of a tensor with `height` rows. Duplicates add up."},
    "Value": _either(*_DENSE, named("Sparse")),
    **_program_schemas(),
    "Call": _call(_map(_either(named("Value"), _list(named("Value")))), {"type": "object"}, STRING),
    "ModelRun": _closed(
        {
            "inputs": _map(named("Value")),
            "outputs": _list(STRING),
            "sequence": _SEQUENCE,
            **_ANY_CALL,
        },
        "inputs",
    ),
    "Generate": _closed(
        {
            "inputs": _map(_either(named("Tensor"), _ELEMENTS)),
            **dict.fromkeys(("max_new_tokens", "top_k"), _SIZE),
            "temperature": _NUMBER | {"minimum": 0},
            "top_p": _NUMBER | {"minimum": 0, "maximum": 1},
            "seed": _INTEGER,
            "stop_tokens": _list(_SIZE),
            "stream": _FLAG,
        },
        "inputs",
    ),
    "Generated": record(
        {
            "outputs": record({"tokens": named("Tensor")}),
            "finish_reason": STRING | {"enum": ["stop", "length"]},
            "cached_tokens": _SIZE,
            "timing": record(_TIMING["properties"] | {"first_token_us": _NUMBER}),
        },
        *("outputs", "finish_reason", "timing"),
    ),
    "OnnxFiles": _closed(
        {"onnx": named("Tensor"), "external_data": _map(named("Tensor")), **OPTIONS}, "onnx"
    )
    | {"description": "An ONNX file and its external data, each as a uint8 tensor or as binary"},
    "Upload": _UPLOAD,
    "Warmup": _closed({"plans": _list({"type": "object"})}, "plans"),
    "Result": record(
        {
            "outputs": _map(_either(named("Tensor"), named("Sparse"))),
            "revision": STRING,
            "timing": _TIMING,
            "kernels": _list(
                record(
                    {
                        "op": STRING,
                        "impl": STRING,
                        "cache": STRING,
                        "compute_us": _NUMBER,
                        "name": STRING,
                        "shapes": _list(_list(_SIZE)),
                    }
                )
            ),
            "variables": _map(record({"epoch": _SIZE, "version": _SIZE})),
        },
        *("outputs", "timing", "kernels"),
    ),
    "Error": record(
        {"error": record({"code": STRING, "message": STRING}, "code", "message")}, "error"
    ),
    "InferRequest": record(
        {
            "id": STRING,
            "parameters": {"type": "object"},
            "inputs": _list(_closed(_V2_TENSOR, "name", "datatype", "shape")),
            "outputs": _list(_closed({"name": STRING, "parameters": {"type": "object"}}, "name")),
        },
        "inputs",
    ),
    "InferReply": record(
        {"model_name": STRING, "parameters": _TIMING, "outputs": _list(record(_V2_TENSOR))},
        *("model_name", "outputs"),
    ),
    "Index": _list(
        record(dict.fromkeys(("name", "version", "state", "reason"), STRING), "name", "state")
    ),
    "InferError": record({"error": STRING}, "error"),
}


def call(operator: Operator) -> Schema:
    """The body of a call of `operator`."""
    inputs = _closed(
        {each.name: _input(each) for each in operator.inputs},
        *(each.name for each in operator.inputs if not each.optional),
    )
    required = [each.name for each in operator.attrs if each.required]
    attrs = _closed({each.name: _attribute(each) for each in operator.attrs}, *required)
    name = STRING
    if not any(each.many for each in operator.outputs):
        name = STRING | {"enum": [each.name for each in operator.outputs]}
    return _call(inputs, attrs, name, *(["attrs"] if required else []))


def _input(declared: Input) -> Schema:
    value = named("Value") if declared.sparse else _either(*_DENSE)
    return (_list(value) if declared.many else value) | {"description": declared.doc}


def _attribute(declared: Attr) -> Schema:
    schema = _ATTRIBUTES[declared.kind] | {"description": declared.doc}
    if declared.choices and declared.kind != "padding":
        schema["enum"] = list(declared.choices)
    if declared.default is not None:
        schema["default"] = declared.default
    return schema
