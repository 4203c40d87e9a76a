"""Every operation of a client, written once. None of it does I/O.

An operation is a generator that builds requests and reads replies. `Client` and `AsyncClient`
differ only in how they wait for it; see `_waits`.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, cast, overload
from urllib.parse import quote

from numpy.typing import NDArray

from . import _sequences
from ._arrays import as_dtype, as_tensor, is_bare
from ._calls import IF_ABSENT, STATE, Call, path_of, read, upload, write_headers
from ._errors import refusal
from ._generation import Sampling, call_of, generate
from ._gradients import OperatorsWithGradients
from ._loading import Source, load
from ._models import Model, pinned, with_parts
from ._operands import Operand
from ._origins import Origin, naming_lines
from ._program import Program
from ._residents import Constant, Variable
from ._results import Generated, Result
from ._snapshots import read_one, read_together
from ._stored import run_program
from ._transport import Request, Transport
from ._values import CONSTANT_PREFIX
from ._waits import Waiting, run_blocking
from ._wire import pack, unpack

DEFAULT_URL = "http://127.0.0.1:8000"

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Operation(Protocol[P, T_co]):
    """For type checkers: a method whose value one client returns and the other awaits."""

    @overload
    def __get__(self, client: Core[Result], owner: Any) -> Callable[P, T_co]: ...

    @overload
    def __get__(
        self, client: Core[Coroutine[Any, Any, Result]], owner: Any
    ) -> Callable[P, Coroutine[Any, Any, T_co]]: ...

    def __get__(self, client: Any, owner: Any) -> Any: ...


def _operation(steps: Callable[Concatenate[Any, P], Waiting[T]]) -> _Operation[P, T]:
    @functools.wraps(steps)
    def method(self: Core[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._drive(steps(self, *args, **kwargs))

    return cast("_Operation[P, T]", method)


def _origins_of(target: object) -> Sequence[Origin]:
    return target._origins if isinstance(target, Program | Model) else ()


class Core(OperatorsWithGradients[R]):
    _drive: Callable[[Waiting[Any]], Any]

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 60.0,
        retry_for: float | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """`timeout` bounds a whole call in seconds, and `retry_for` its retries (0 for none).

        `url`, `api_key` and `ca_file` default to KERNELSERVE_URL, KERNELSERVE_API_KEY and
        KERNELSERVE_CA_FILE.
        """
        url = url or os.environ.get("KERNELSERVE_URL") or DEFAULT_URL
        api_key = os.environ.get("KERNELSERVE_API_KEY", "") if api_key is None else api_key
        ca_file = ca_file or os.environ.get("KERNELSERVE_CA_FILE")
        ca_path = os.path.abspath(ca_file) if ca_file else None
        self._transport = Transport(url, api_key.strip(), timeout, retry_for, ca_path)

    @property
    def url(self) -> str:
        return self._transport.endpoint.url

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def call(
        self,
        op: str,
        inputs: Mapping[str, Operand | None],
        attrs: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> R:
        """Any operator by name. `outputs` lists exactly what to compute and return."""
        work = Call.of_operator(op, inputs, attrs, outputs).run(self._transport)
        return self._drive(work)  # type: ignore[no-any-return]

    @_operation
    def run(
        self,
        program: Program,
        inputs: Mapping[str, Operand] | None = None,
        *,
        profile: bool | None = None,
    ) -> Waiting[Result]:
        """Runs a program in one round trip.

        With `profile`, each of the result's `kernels` also has its step's name and shapes. With
        False, there is one for each kind of operator.
        """
        work = run_program(self._transport, program, inputs or {}, profile)
        return naming_lines(work, _origins_of(program))

    @_operation
    def load(
        self,
        source: Source,
        *,
        precision: str = "float32",
        skip_padding: str | None = None,
        state: Mapping[str, str] | None = None,
    ) -> Waiting[Model]:
        """Uploads an ONNX file, by its path or as bytes, or a program. A path brings the model's
        external data too.

        `precision` may be "bfloat16" or "int8". `skip_padding` names a [batch, length] mask input,
        and each row of a batch then runs as if alone, at its own length. `state` maps an input to
        the output that has its next value, for a `sequence`.
        """
        options = {"precision": precision, "skip_padding": skip_padding}
        work = load(self._transport, source, options | {"state": dict(state or {}) or None})
        return naming_lines(work, _origins_of(source))

    @_operation
    def run_model(
        self,
        name: Model | str,
        inputs: Mapping[str, Operand],
        outputs: Sequence[str] | None = None,
        *,
        version: int | str | None = None,
        profile: bool | None = None,
    ) -> Waiting[Result]:
        """Runs a `Model`, or one of the server's own. `outputs` may name an ONNX graph's values.

        Without a `version`, the server uses the highest that it serves.
        """
        call = Call.of_model(pinned(name, version), inputs, outputs).profiled(profile)
        return naming_lines(call.run(self._transport), _origins_of(name))

    def sequence(
        self, model: Model | str, *, version: int | str | None = None
    ) -> _sequences.Sequence[R]:
        """For calls that keep the model's state on the server, from each to the next."""
        return _sequences.Sequence(self._transport, self._drive, pinned(model, version))

    @_operation
    def generate(
        self,
        model: Model | str,
        inputs: Mapping[str, Operand],
        *,
        version: int | str | None = None,
        **options: Unpack[Sampling],
    ) -> Waiting[Generated]:
        """Continues one sequence of `input_ids`, or decodes Whisper's `input_features`.

        It is greedy unless `temperature` is above 0. It ends at one of `stop_tokens`, by default
        the model's, or after `max_new_tokens`, by default 128.
        """
        return generate(self._transport, call_of(pinned(model, version), inputs, options))

    @_operation
    def put(self, value: Any) -> Waiting[Constant]:
        """Stores a constant: sent once, packed once, and sent again if a server lacks it."""
        constant = value if isinstance(value, Constant) else Constant(value)
        yield from upload(self._transport, constant, self._transport.deadline())
        return constant

    @_operation
    def variable(self, name: str, initial: Any = None) -> Waiting[Variable]:
        """Attaches to a variable. If there is none, it is created from `initial`."""
        if name.startswith(CONSTANT_PREFIX):
            raise ValueError(f"{name!r} is the name of a constant, not of a variable")
        if initial is None:
            return Variable(self, (yield from self._describe(name)))
        return Variable(self, (yield from self._store(name, initial, IF_ABSENT)))

    @_operation
    def delete(self, tensor: Constant | Variable | Model | str) -> Waiting[None]:
        """Removes a resident tensor or an uploaded model from the server."""
        if isinstance(tensor, Model):
            yield from self._send(Request("DELETE", path_of("models", tensor.name)))
            return
        name = tensor if isinstance(tensor, str) else tensor.name
        headers = write_headers(state=not name.startswith(CONSTANT_PREFIX))
        yield from self._send(Request("DELETE", path_of("tensors", name), None, headers))

    @_operation
    def tensors(self) -> Waiting[list[dict[str, Any]]]:
        """The resident tensors. Behind a proxy, those of the replica that holds the variables."""
        return self._ask(Request("GET", "/v1/tensors", None, STATE), "tensors")

    @_operation
    def checkpoint(self) -> Waiting[dict[str, Any]]:
        """Saves all variables, as they are at one moment, to the server's data folder."""
        return self._ask(Request("POST", "/v1/checkpoint", [], STATE))

    @_operation
    def warmup(
        self,
        target: str | Program,
        inputs: Mapping[str, Operand],
        attrs: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Waiting[dict[str, int]]:
        """Builds the plan for an operator or a program. An input may be a `TensorSpec`."""
        if isinstance(target, str):
            call = Call.of_operator(target, inputs, attrs, outputs)
            call.fields["op"] = target
        elif attrs is None and outputs is None:
            call = Call.of_program(target, inputs)
        else:
            raise ValueError("a program has its own attributes and outputs")
        return naming_lines(call.warm(self._transport), _origins_of(target))

    @_operation
    def warmup_model(
        self, name: Model | str, dims: Mapping[str, int], *, version: int | str | None = None
    ) -> Waiting[dict[str, int]]:
        """Builds a model's plan for these sizes of its named dimensions.

        An ONNX input of one element that decides a shape gets its value there too, by its name.
        """
        name = pinned(name, version)
        plan = {"model": name.name if isinstance(name, Model) else name, "dims": dict(dims)}
        call = Call("/v1/warmup", "warmup_model", {}, plan)
        if isinstance(name, Model):
            call.models = with_parts({name.name: name})
        return naming_lines(call.warm(self._transport), _origins_of(name))

    @_operation
    def info(self) -> Waiting[dict[str, Any]]:
        """The server's versions, instruction set, threads and limits."""
        return self._ask(Request("GET", "/v1/info"))

    @_operation
    def ops(self) -> Waiting[dict[str, Any]]:
        """Each operator's inputs, attributes and outputs, by name."""
        return self._ask(Request("GET", "/v1/ops"), "ops")

    @_operation
    def models(self) -> Waiting[list[dict[str, Any]]]:
        """Each loaded model's name, revision, inputs and outputs."""
        return self._ask(Request("GET", "/v1/models"), "models")

    @_operation
    def reload(self) -> Waiting[dict[str, list[str]]]:
        """Has the server read its models again. Gives the names `loaded` and `removed`."""
        return self._ask(Request("POST", "/v1/reload", []))

    @_operation
    def cache(self) -> Waiting[dict[str, int]]:
        """The plan cache's size, hits, misses and evictions."""
        return self._ask(Request("GET", "/v1/cache"))

    @_operation
    def clear_cache(self) -> Waiting[None]:
        """Drops every plan."""
        yield from self._send(Request("DELETE", "/v1/cache"))

    @_operation
    def _read(self, variable: Variable) -> Waiting[NDArray[Any]]:
        array, _ = yield from read_one(self._transport, variable)
        return array

    def _read_together(self, variables: Sequence[Variable]) -> list[NDArray[Any]]:
        """Reads them at one moment for `Program.save`. It blocks even on an `AsyncClient`."""
        return run_blocking(read_together(self._transport, variables))

    @_operation
    def _assign(self, variable: Variable, value: Any) -> Waiting[None]:
        if is_bare(value):
            value = as_dtype(value, variable.dtype)
        variable._attach((yield from self._store(variable.name, value)))

    @_operation
    def _reattach(self, variable: Variable) -> Waiting[None]:
        variable._attach((yield from self._describe(variable.name)))

    def _store(self, name: str, value: Any, headers: str = "") -> Waiting[Any]:
        body = pack(as_tensor(value))
        return self._ask(Request("PUT", path_of("tensors", name), body, write_headers() + headers))

    def _describe(self, name: str) -> Waiting[Any]:
        # From the list, because asking for the variable itself would download its value.
        request = Request("GET", f"/v1/tensors?name={quote(name, safe='')}", None, STATE)
        if name and (listed := (yield from self._ask(request, "tensors"))):  # "" would list all
            return listed[0]
        message = f"there is no variable {name!r}; give variable() an initial value to create it"
        raise refusal(404, {"code": "tensor_not_found", "message": message, "names": [name]})

    def _send(self, request: Request) -> Waiting[memoryview]:
        return self._transport.send(request, self._transport.deadline())

    def _ask(self, request: Request, key: str | None = None) -> Waiting[Any]:
        body = yield from self._send(request)
        return read(lambda body: unpack(body)[key] if key else unpack(body), body)
