"""Checks a request to generate against its model, and finds the tokens to start from."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelserve.errors import ServiceError, check_names
from kernelserve.messages import Generate
from kernelserve.models.model import Model
from kernelserve.models.state import MASKS, SUPPLIED
from kernelserve.runtime.binding import literals
from kernelserve.runtime.stateful import typed
from kernelserve.wire import NUMPY_DTYPES, Tensor, brief, from_array, to_array

IDS, DECODER_IDS = "input_ids", "decoder_input_ids"
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"


class Prompt(NamedTuple):
    tokens: list[int | None]  # the decoder's. None stands for Whisper's language.
    longest: int  # with the new ones
    encoder_inputs: dict[str, Tensor]


def read_prompt(model: Model, request: Generate) -> Prompt:
    _check_model(model)
    config, given = model.generation, dict(request.inputs)
    own = model.signature.inputs.keys()
    known = [*own, DECODER_IDS] if model.decoder else [IDS, MASKS[0]]
    check_names("unknown_input", "input", given, known)
    tokens: list[int | None] = list(config.start)
    if (name := DECODER_IDS if model.decoder else IDS) in given or not (model.decoder and tokens):
        tokens = [*_ids(name, given.pop(name, None), model.decoder or model)]
    encoder_inputs = _encoder_inputs(model, given) if model.decoder else {}
    if not model.decoder and MASKS[0] in given:
        _check_mask(MASKS[0], given[MASKS[0]], len(tokens))

    longest = len(tokens) + request.max_new_tokens
    if config.longest and len(tokens) >= config.longest:
        raise ServiceError(
            "shape_mismatch",
            f"the prompt has {len(tokens)} tokens, and the model takes at most {config.longest} "
            "with the new ones",
        )
    return Prompt(tokens, min(longest, config.longest or longest), encoder_inputs)


def _check_model(model: Model) -> None:
    decoder = model.decoder or model
    if not model.generates or not decoder.state:
        raise ServiceError(
            "invalid_request",
            "this model cannot generate: that takes the inputs input_ids and past_key_values.*, "
            "and the outputs logits and present.*. Export it with a task that ends in -with-past.",
        )
    made = {
        IDS,
        *SUPPLIED,
        *decoder.state.outputs,
        *([ENCODED, ENCODER_MASK] * bool(model.decoder)),
    }
    if unknown := [name for name in decoder.signature.inputs if name not in made]:
        message = f"generate cannot make the decoder's input {brief(unknown[0])}"
        raise ServiceError("invalid_request", message)


def _check_mask(name: str, value: Any, length: int) -> None:
    if len(mask := _row(name, value)) != length:
        message = f"{name} has {len(mask)} positions, but {IDS} has {length}"
        raise ServiceError("shape_mismatch", message)
    if not mask.all():
        message = f"{name} must be all ones, or be left out: a prompt needs no padding"
        raise ServiceError("invalid_value", message)


def _ids(name: str, value: Any, model: Model) -> list[int]:
    if value is None:
        raise ServiceError("missing_input", f"the input {brief(name)} is required: token ids")
    if (ids := _row(name, value)).dtype.kind not in "iu":
        raise ServiceError("dtype_mismatch", f"{name} must be integers, but is {ids.dtype}")
    if ids.min() < 0:
        raise ServiceError("invalid_value", f"{name} must not be negative, but has {ids.min()}")
    dtype = model.signature.inputs[IDS]["dtype"]
    if int(ids.max()) != int(ids.max().astype(NUMPY_DTYPES[dtype])):
        message = f"{name} has {ids.max()}, which does not fit the model's {dtype}"
        raise ServiceError("invalid_value", message)
    return list(ids.tolist())


def _row(name: str, value: Any) -> NDArray[Any]:
    try:
        tensor = (
            literals.read_as(value, "int64") if isinstance(value, list) else _dense(name, value)
        )
    except ServiceError as error:
        raise error.within(f"input {brief(name)}") from None
    if tensor.shape[:-1] not in ((), (1,)) or tensor.shape[-1:] in ((), (0,)):
        raise ServiceError(
            "shape_mismatch",
            f"{name} must be one sequence, [length] or [1, length], that is not empty, but is "
            f"{list(tensor.shape)}. The server does the batching.",
        )
    return to_array(tensor).ravel()


def _dense(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise ServiceError("invalid_tensor", f"{name} must be a tensor or a list in the request")
    return value


def _encoder_inputs(model: Model, given: dict[str, Any]) -> dict[str, Tensor]:
    """With a batch of one, and a mask."""
    ports, inputs = model.signature.inputs, dict[str, Tensor]()
    for name, value in given.items():
        tensor = _dense(name, typed(model, name, value))
        shape = (1,) * (len(tensor.shape) + 1 == len(ports[name]["shape"] or ())) + tensor.shape
        if name == IDS:
            _ids(name, tensor, model)
        if shape[:1] != (1,):
            message = f"{name} must have a batch of 1, but is {list(shape)}"
            raise ServiceError("shape_mismatch", f"{message}. The server does the batching.")
        inputs[name] = Tensor(tensor.dtype, shape, tensor.data)
    if IDS in inputs and (mask := ports.get(MASKS[0])):
        ones = np.ones(inputs[IDS].shape, NUMPY_DTYPES[mask["dtype"]])
        inputs.setdefault(MASKS[0], from_array(ones))
    return inputs
