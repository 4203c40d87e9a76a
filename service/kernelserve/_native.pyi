"""The module built from native/. kernels/kernels.h there describes each kernel's arguments."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

_Shape: TypeAlias = Sequence[int]
_Input: TypeAlias = Resident | memoryview | bytes | None
# The outputs, a line naming each step's implementation, each step's microseconds as float64, those
# spent packing, the steps' sum, and the most calls that shared a step.
_Outcome: TypeAlias = tuple[list[memoryview], str, bytes, float, float, int]

class StepFailed(Exception):
    """args are the step that met a bad value, and a message."""

class Cancelled(Exception): ...

class Cancellation:
    def request(self) -> None: ...
    def is_requested(self) -> bool: ...

class Kernel:
    @property
    def scratch_bytes(self) -> int: ...
    @property
    def held_bytes(self) -> int: ...

class AdamState:
    """Its bytes are the first moments and then the second, as float32."""

    steps: int
    def __init__(self, count: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Holdings:
    @property
    def tensor_bytes(self) -> int: ...
    @property
    def pack_bytes(self) -> int: ...
    def limit_packs(self, nbytes: int, /) -> None: ...

class Resident:
    def __init__(self, data: memoryview, is_variable: bool, /) -> None: ...
    @property
    def nbytes(self) -> int: ...
    @staticmethod
    def adopt(block: memoryview, /) -> Resident:
        """A constant, with no copy, of all that `allocate` or a run returned."""
    def pin(self, holdings: Holdings, /) -> None: ...
    def release(self) -> None: ...
    @property
    def is_released(self) -> bool: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Dataflow:
    def __init__(
        self,
        input_alignments: Sequence[int],
        kernels_reads_writes_and_steps: Sequence[tuple[int, list[int], list[int], int]],
        outputs: Sequence[int],
        steps: int,
        folded_slots_sources_and_digests: Sequence[tuple[int, list[int], bytes]],
        /,
    ) -> None: ...
    @property
    def input_count(self) -> int: ...

class Executable:
    def __init__(
        self,
        dataflow: Dataflow,
        kernels: Sequence[Kernel],
        slot_bytes: Sequence[int],
        launch_work: Sequence[float],
        launch_scratch_bytes: Sequence[int],
        /,
    ) -> None: ...
    @property
    def peak_memory(self) -> float: ...
    @property
    def held_bytes(self) -> int: ...
    def folded_work(self, inputs: list[_Input], /) -> float: ...
    def run(self, inputs: list[_Input], cancellation: Cancellation | None, /) -> _Outcome: ...
    def prepare(self, inputs: list[_Input], cancellation: Cancellation | None, /) -> None: ...

class Leader:
    def __init__(self, lane: int, on_pause: Callable[[], None], /) -> None: ...
    def attach(self) -> None: ...
    def request_pause(self) -> None: ...

def run_together(
    calls: Sequence[tuple[Executable, list[_Input], Cancellation | None]], /
) -> tuple[list[_Outcome | Exception], float, str]:
    """How each call ended, the microseconds for all, and why a shared step failed if one did."""

def allocate(nbytes: int, /) -> memoryview: ...
def configure(threads: int, pool_bytes: int, /, lanes: int = 1) -> None: ...
def set_pack_limit(nbytes: int, /) -> None: ...
def info() -> dict[str, object]: ...
def thread_count() -> int: ...
def lane_count() -> int: ...
def release_freed_memory() -> None: ...
def pack_stats() -> tuple[int, int, int]:
    """How many packs are kept, their bytes, and how many were ever made."""

def map(
    instructions: Sequence[tuple[str, Sequence[int]]],
    literals: Sequence[int],
    arithmetic: str,
    dtypes: Sequence[str],
    shapes: Sequence[_Shape],
    shape: _Shape,
    out: str,
    /,
) -> Kernel: ...
def cast(source: str, out: str, /) -> Kernel: ...
def copy(
    placements: Sequence[tuple[_Shape, int, _Shape, int, _Shape]], dtype: str, count: int, /
) -> Kernel: ...
def gather(height: int, width: int, dtype: str, out: str, /) -> Kernel: ...
def cross_entropy(classes: int, dtype: str, ignored: int | None, /) -> Kernel: ...
def cross_entropy_grad(classes: int, dtype: str, out: str, ignored: int | None, /) -> Kernel: ...
def dropout(count: int, dtype: str, out: str, seed: str, default_p: float, /) -> Kernel: ...
def uniform(count: int, dtype: str, seed: int, /) -> Kernel: ...
def libm(function: str, dtype: str, /) -> Kernel: ...
def bitwise(function: str, dtype: str, /) -> Kernel: ...
def fft(
    outer: int,
    given: tuple[int, int],
    inner: int,
    length: int,
    made: tuple[int, int],
    inverse: bool,
    dtype: str,
    /,
) -> Kernel: ...
def grid_sample(
    shape: Sequence[int], points: int, mode: str, padding: str, align_corners: bool, dtype: str, /
) -> Kernel: ...
def roi_align(
    shape: Sequence[int],
    bins: Sequence[int],
    samples: int,
    scale: float,
    half_pixel: bool,
    maximum: bool,
    dtype: str,
    /,
) -> Kernel: ...
def check_rows(what: str, height: int, /) -> Kernel: ...
def reduce(
    function: str, outer: int, axis: int, inner: int, dtype: str, arithmetic: str, /
) -> Kernel: ...
def wide_sum(outer: int, axis: int, inner: int, /) -> Kernel: ...
def find(outer: int, axis: int, inner: int, dtype: str, last: bool, /) -> Kernel: ...
def cumsum(
    outer: int, axis: int, inner: int, dtype: str, exclusive: bool, reverse: bool, /
) -> Kernel: ...
def softmax(rows: int, columns: int, dtype: str, out: str, logarithm: bool, /) -> Kernel: ...
def layer_norm(
    rows: int,
    columns: int,
    dtype: str,
    out: str,
    has_scale: bool,
    has_bias: bool,
    epsilon: float,
    /,
) -> Kernel: ...
def layer_norm_grad(
    rows: int, columns: int, dtype: str, grad_out: str, out: str, epsilon: float, /
) -> Kernel: ...
def axpy(sign: float, x: str, y: str, out: str | None, height: int, width: int, /) -> Kernel: ...
def adam(
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    param: str,
    grad: str,
    height: int,
    width: int,
    /,
) -> Kernel: ...
def set_adam_state(variable: Resident, state: AdamState | None, /) -> None: ...
def assign(dtype: str, /) -> Kernel: ...
def merge_rows(dtypes: Sequence[str], out: str, height: int, width: int, /) -> Kernel: ...
def exact_rows(sign: int, out: str, height: int, width: int, /) -> Kernel: ...

_Blocks: TypeAlias = tuple[int, int, str, str | None]

def matmul(
    *,
    x: tuple[str, _Shape, bool],
    y: tuple[str, _Shape, bool],
    m: int,
    k: int,
    n: int,
    y_may_be_resident: bool,
    precision: str,
    blocks: _Blocks | None,
    activation: str,
    residual: str,
    out: str,
) -> Kernel: ...
def weight_columns(
    y: tuple[str, _Shape, bool], k: int, n: int, precision: str, blocks: _Blocks | None, /
) -> Kernel:
    """None if the pack cannot be read."""

def wide_matmul(
    x: tuple[str, _Shape, bool],
    y: tuple[str, _Shape, bool],
    m: int,
    k: int,
    n: int,
    out: str,
    /,
) -> Kernel: ...

_Recurrent: TypeAlias = tuple[str, int | None, int, int, int, _Shape, bool, str, str, str, str]

def lstm(shape: _Recurrent, activations: Sequence[str], hidden: str, cell: str, /) -> Kernel: ...
def lstm_grad(shape: _Recurrent, activations: Sequence[str], /) -> Kernel: ...
def gru(
    shape: _Recurrent, activations: Sequence[str], linear_before_reset: bool, hidden: str, /
) -> Kernel: ...
def attention(
    *,
    heads: _Shape,
    queries: int,
    keys: int,
    key_size: int,
    value_size: int,
    query: tuple[str, _Shape, int],
    key: tuple[str, _Shape, int],
    value: tuple[str, _Shape, int],
    out: tuple[str, _Shape, int],
    mask: tuple[str, _Shape, int] | None,
    mask_has_columns: bool,
    scale: float,
    softcap: float,
    is_causal: bool,
    zero_masked_rows: bool,
    mask_mode: int = 0,
    grads: Sequence[tuple[str, _Shape, int]] | None = None,
    cache: Sequence[int] | None = None,
) -> Kernel:
    """With the layouts of `grads`, it is the gradient. With a `cache`, it appends to that."""

def append(
    batch: int, heads: int, past: int, added: int, length: int, row_bytes: int, /
) -> Kernel: ...
def rotary(rows: _Shape, table_strides: _Shape, size: int, /) -> Kernel: ...
def sample(count: int, /) -> Kernel: ...
def norm(shape: _Shape, centered: bool, dtype: str, out: str, epsilon: float, /) -> Kernel: ...
def dynamic_quantize() -> Kernel: ...
def byte_lookup(columns: int, /) -> Kernel: ...
def take(outer: int, size: int, inner: int, dtype: str, /) -> Kernel: ...
def locate(shape: _Shape, strides: _Shape, sizes: _Shape, steps: _Shape, /) -> Kernel: ...
def scatter(height: int, width: int, dtype: str, combine: str, /) -> Kernel: ...
def top_k(outer: int, size: int, inner: int, k: int, largest: bool, dtype: str, /) -> Kernel: ...
def count_true(size: int, /) -> Kernel: ...
def nonzero(shape: _Shape, count: int, /) -> Kernel: ...
def suppress(batch: int, classes: int, count: int, capacity: int, centred: bool, /) -> Kernel: ...
def pad(shape: _Shape, before: _Shape, after: _Shape, mode: str, dtype: str, /) -> Kernel: ...
def range(count: int, dtype: str, /) -> Kernel: ...

_Window: TypeAlias = Sequence[tuple[int, int, int, int, int, int, int]]
_Epilogue: TypeAlias = tuple[str, str, float, float, bool, bool, str, str]

def convolution(
    *,
    images: int,
    groups: int,
    inputs: int,
    outputs: int,
    window: _Window,
    x: str,
    weight: str,
    transposed_taps: int,
    precision: str,
    size_varies: bool,
    averages: bool,
    is_gated: bool,
    epilogue: _Epilogue,
) -> Kernel: ...
def convolution_pack_growth(
    groups: int, inputs: int, outputs: int, window: _Window, x: str, weight: str, precision: str, /
) -> float: ...
def transposes_directly(inputs: int, outputs: int, window: _Window, /) -> bool: ...
def transposed_convolution(
    images: int, inputs: int, outputs: int, window: _Window, epilogue: _Epilogue, /
) -> Kernel: ...
def overlap_add(
    images: int, groups: int, channels: int, window: _Window, epilogue: _Epilogue, /
) -> Kernel: ...
def pool(
    pooling: str, images: int, channels: int, window: _Window, dtype: str, out: str, /
) -> Kernel: ...
def pool_indices(
    images: int, channels: int, window: _Window, dtype: str, strides: Sequence[int], /
) -> Kernel: ...
def resize(
    outer: int,
    axes: Sequence[tuple[int, int, tuple[float, float, float, int, float, bool]]],
    inner: int,
    dtype: str,
    /,
) -> Kernel: ...
