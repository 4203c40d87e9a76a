"""Small random ONNX graphs, made of what the rewrite rules look for and of near misses."""

import math
import random
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

import onnx
from onnx import helper, numpy_helper

OPSET = 22
HALVES = ("float16", "bfloat16")
# ONNX Runtime has few kernels for float64, and integers have no fractions to normalise.
SINGLES = ("float32", *HALVES)
FLOATS = (*SINGLES, "float64")
ANY = (*FLOATS, "int32", "int64")
SHAPES = [
    *(("n", 4, 4, 4), ("n", 4, "l", 3), ("n", 1, "l", 5), (1, 3, 4, 4), (2, 4, 1, 1)),
    *(("n", "l", 4), (1, "l", 4), (1, 5, 4), ("l", 1, 4), (4, 4, 4), ("n", "l", 48)),
    *((4, 4), ("n", 4), (1, 3), (3, 1), ("n", 48)),
]
_STEPS = []


def _step(dtypes, weight=1):
    def register(method):
        _STEPS.extend([(method, dtypes)] * weight)
        return method

    return register


def _code(dtype):
    return helper.np_dtype_to_tensor_dtype(_numpy(dtype))


def _numpy(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple  # of numbers, and names for the free sizes

    @property
    def rank(self):
        return len(self.shape)


class Unsuitable(Exception):
    """The step does not apply to this tensor."""


def _require(condition):
    if not condition:
        raise Unsuitable


class RandomGraph:
    """`outputs` are declared, and `inner` is a value to ask for by name."""

    def __init__(self, seed, dtype):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)
        self.pick = random.Random(seed).choice
        self.nodes, self.inputs, self.constants = [], [], {}
        self.values = [self.input(self.pick(SHAPES))]
        self.computed = []
        steps, length = [step for step, dtypes in _STEPS if dtype in dtypes], self.pick(range(2, 9))
        while len(self.values) <= length:
            self._grow(self.pick(steps))
        last = self.values[-1]
        if dtype == "float32" and self.chance(8):  # only here, since a tie may round either way
            last = self.op("QuantizeLinear", last, self.number(0.11), self.number(3, "int8"))
        extra = [self.pick(self.computed) for _ in range(self.pick([0, 0, 1, 2]))]
        self.outputs = list(dict.fromkeys([last, *extra]))
        self.inner = self.pick(self.computed)

    def _grow(self, step):
        before = len(self.nodes), len(self.computed), len(self.inputs)
        try:
            result = step(self, self.pick(self.values[-1:] * 6 + self.values[-3:]))
            _require(2 <= result.rank <= 4 and 0 not in result.shape and result in self.computed)
            _require(math.prod(s if isinstance(s, int) else 4 for s in result.shape) < 5000)
            self.values.append(result)
        except (Unsuitable, onnx.shape_inference.InferenceError):
            del self.nodes[before[0] :], self.computed[before[1] :], self.inputs[before[2] :]

    # The results

    def __str__(self):
        """As ONNX prints it, without the weights' elements."""
        return re.sub(r" =  \{[^}]{40,}\}", "", onnx.printer.to_text(self.model(self.outputs)))

    def model(self, outputs, as_float32=False):
        """`as_float32` gives what a 16-bit graph means: only its casts round."""

        def held(dtype):
            return "float32" if as_float32 and dtype in HALVES else dtype

        nodes = []
        for node in self.nodes:
            if as_float32 and node.op_type == "Cast" and node.attribute[0].i in map(_code, HALVES):
                half = f"{node.output[0]}_half"
                nodes.append(helper.make_node("Cast", node.input, [half], to=node.attribute[0].i))
                node = helper.make_node("Cast", [half], node.output, to=_code("float32"))
            nodes.append(node)
        read = {name for node in nodes for name in node.input}
        graph = helper.make_graph(
            nodes,
            "random",
            [helper.make_tensor_value_info(n, _code(held(d)), s) for n, d, s in self.inputs],
            [helper.make_tensor_value_info(n, _code(held(d)), None) for n, d, _ in outputs],
            [
                numpy_helper.from_array(array.astype(_numpy(held(array.dtype.name))), name)
                for name, array in self.constants.items()
                if name in read
            ],
        )
        # Opset 22 only added bfloat16, and ONNX Runtime lacks some of its operators.
        opsets = [helper.make_opsetid("", 21 if as_float32 else OPSET)]
        opsets.append(helper.make_opsetid("com.microsoft", 1))
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, **sizes):
        """Integers are too large for a float32 to hold."""
        largest = {"int32": 1 << 25, "int64": 1 << 40}
        return {
            name: self.random([sizes.get(size, size) for size in shape], dtype, largest.get(dtype))
            for name, dtype, shape in self.inputs
        }

    # The parts

    def chance(self, one_in):
        return self.pick(range(one_in)) == 0

    def random(self, shape, dtype, spread=None):
        if dtype in FLOATS:
            return np.asarray(self.rng.standard_normal(shape) * (spread or 1)).astype(_numpy(dtype))
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.7)
        return np.asarray(self.rng.integers(-(spread or 3), spread or 3, shape)).astype(dtype)

    def input(self, shape, dtype=None):
        _require(all(isinstance(size, int) or size in ("n", "l") for size in shape))
        self.inputs.append(Tensor(f"x{len(self.inputs)}", dtype or self.dtype, tuple(shape)))
        return self.inputs[-1]

    def constant(self, array):
        name = f"c{len(self.constants)}"
        self.constants[name] = array
        return Tensor(name, array.dtype.name, array.shape)

    def number(self, value, dtype=None):
        return self.constant(np.asarray(value).astype(_numpy(dtype or self.dtype)))

    def weight(self, *shape, depth=1):
        _require(all(isinstance(size, int) for size in (*shape, depth)))
        spread = depth**-0.5 if self.dtype in FLOATS else None
        return self.constant(self.random(shape, self.dtype, spread))

    def op(self, operator, *operands, **attrs):
        """A number stands for a constant of the graph's dtype, and a list for one of int64."""
        xs = [
            x if isinstance(x, Tensor) else self.number(x, "int64" if isinstance(x, list) else None)
            for x in operands
        ]
        name = f"v{len(self.nodes)}"
        node = helper.make_node(operator, [x.name for x in xs], [name], **attrs)
        types = {x.name: helper.make_tensor_type_proto(_code(x.dtype), x.shape) for x in xs}
        known = {
            x.name: numpy_helper.from_array(self.constants[x.name])
            for x in xs
            if x.name in self.constants
        }
        schema = onnx.defs.get_schema(operator, OPSET)
        try:
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, known)
        except onnx.checker.ValidationError:  # the operator does not take this dtype
            raise Unsuitable from None
        result = inferred[name].tensor_type
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or f"{name}_{axis}"
            for axis, dim in enumerate(result.shape.dim)
        )
        self.nodes.append(node)
        dtype = helper.tensor_dtype_to_np_dtype(result.elem_type).name
        self.computed.append(Tensor(name, dtype, shape))
        return self.computed[-1]

    def microsoft(self, operator, shape, *operands, dtype=None, **attrs):
        """One of ONNX Runtime's own operators, whose result ONNX cannot infer."""
        name, inputs = f"v{len(self.nodes)}", [x.name if x else "" for x in operands]
        self.nodes.append(
            helper.make_node(operator, inputs, [name], domain="com.microsoft", **attrs)
        )
        self.computed.append(Tensor(name, dtype or self.dtype, tuple(shape)))
        return self.computed[-1]

    def shaped(self, latest, shape):
        """For a result whose sizes ONNX's inference cannot name."""
        self.computed[-1] = latest._replace(shape=tuple(shape))
        return self.computed[-1]

    def either_way(self, operator, x, y):
        return self.op(operator, *self.pick([(x, y), (y, x)]))

    def order(self, x):
        axes = list(range(x.rank))
        return [axes.pop(self.pick(range(len(axes)))) for _ in range(x.rank)]

    def like(self, x):
        others = [each for each in self.values if each.shape == x.shape and each != x]
        return self.pick(others or [x])

    def along(self, x):
        """A weight that varies along one axis, which is often that of the channels."""
        axis = self.pick([1, x.rank - 1, *range(x.rank)])
        size = x.shape[axis] if isinstance(x.shape[axis], int) else 1
        return self.weight(size, *[1] * (x.rank - 1 - axis))

    def partner(self, x):
        match self.pick(["along", "along", "earlier", "earlier", "number", "input", "transposed"]):
            case "along":
                return self.along(x)
            case "earlier":
                return self.like(x)
            case "number":
                shape = self.pick([(), (), (1,), (1,) * 4])
                return self.number(np.full(shape, self.pick([1, 2, -2])))
            case "input":
                return self.input([self.pick([size, size, 1]) for size in x.shape])
        order = self.order(x)
        source = self.input([x.shape[order.index(axis)] for axis in range(x.rank)])
        return self.op("Transpose", source, perm=order)

    # Elementwise steps

    @_step(ANY, 4)
    def binary(self, x):
        operator = self.pick(["Add", "Add", "Sub", "Mul", "Max"])
        is_growing = operator == "Mul" and self.dtype not in FLOATS
        return self.either_way(operator, x, self.along(x) if is_growing else self.partner(x))

    @_step(FLOATS, 2)
    def unary(self, x):
        return self.op(self.pick(["Relu", "Relu", "Tanh", "Sigmoid", "Abs", "Neg"]), x)

    @_step(SINGLES)
    def rare_function(self, x):
        bounded = self.op("Mul", self.op("Tanh", x), 0.9)
        operator = self.pick(["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"])
        return self.op(operator, bounded)

    @_step(("int32", "int64"))
    def bitwise(self, x):
        if self.chance(4):
            return self.op("BitwiseNot", x)
        operator = self.pick(["BitwiseAnd", "BitwiseOr", "BitwiseXor"])
        return self.either_way(operator, x, self.partner(x))

    @_step(FLOATS)
    def by_a_number(self, x):
        operator = self.pick(["Div", "Mul", "Pow"])
        if operator == "Pow":
            return self.op("Pow", self.op("Tanh", x), self.pick([1, 2, 3, 4]))
        return self.op(operator, x, self.pick([1, 0.3, -3]))

    @_step(ANY)
    def clip(self, x):
        return self.op("Clip", x, self.pick([-1, 0, 2]), self.pick([1, 6, 1 << 14]))

    @_step(ANY)
    def select(self, x):
        if self.chance(2):
            return self.op("Where", self.input(x.shape[-2:], "bool"), x, self.partner(x))
        other = self.partner(x)
        return self.op("Where", self.op("Less", x, other), x, other)

    @_step(SINGLES)
    def activation(self, x):
        _require(self.dtype in SINGLES)
        op, half = self.op, self.pick([0.5, 0.5, 0.5, 0.6])
        match self.pick(["gelu", "gelu_tanh", "swish", "hard_swish"]):
            case "swish":
                return self.either_way("Mul", x, op("Sigmoid", self.pick([x, x, self.like(x)])))
            case "hard_swish":
                return self.hard_swish(x)
            case "gelu":
                curve = op("Erf", op("Div", x, self.pick([2**0.5, 2**0.5, 1.5])))
            case _:
                cubic = op("Add", x, op("Mul", op("Pow", x, 3), self.pick([0.044715, 0.06])))
                curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", self.either_way("Mul", x, op("Add", curve, 1)), half)

    def hard_swish(self, x):
        op, relu6 = self.op, self.pick([(3, 6), (3, 6), (3, 6), (2, 6), (3, 5)])
        match self.pick(["whole", "sigmoid", "product first", "quotient first"]):
            case "whole":
                return op("HardSwish", x)
            case "sigmoid":
                gate = op("HardSigmoid", x, alpha=self.pick([1 / 6, 1 / 6, 0.2]))
                return self.either_way("Mul", x, gate)
            case "product first":
                gate = op("Clip", op("Add", x, relu6[0]), 0, relu6[1])
                return op("Div", self.either_way("Mul", x, gate), 6)
        gate = op("Clip", op("Add", x, relu6[0]), 0, relu6[1])
        return self.either_way("Mul", x, op("Div", gate, 6))

    @_step((*HALVES, "float64", "int32"))
    def through_another_dtype(self, x):
        other = {"int32": "int64", "float64": "float64"}.get(self.dtype, "float32")
        return self.op("Cast", self.op("Cast", x, to=_code(other)), to=_code(self.dtype))

    # Sizes and branches that depend on data. Each follows an input's flags, which nothing rounds.

    def flags(self, size):
        return self.input([size, 2], "bool")

    def computed_size(self):
        """An int64 [1], from 1 to 5."""
        flags = self.op("Cast", self.flags(2), to=_code("int64"))
        return self.op("Add", self.op("Reshape", self.op("ReduceSum", flags), [1]), [1])

    @_step(ANY)
    def compress(self, x):
        axis = self.pick(range(x.rank))
        flags = self.op("Gather", self.flags(x.shape[axis]), self.number(0, "int64"), axis=1)
        # The first is always kept, since ONNX Runtime refuses many empty tensors.
        rest = self.op("Slice", flags, [1], [1 << 40])
        flags = self.op("Concat", self.number([True], "bool"), rest, axis=0)
        if self.chance(2):
            return self.op("Compress", x, flags, axis=axis)
        places = self.shaped(self.op("NonZero", flags), (1, f"found{len(self.nodes)}"))
        return self.op("Gather", x, self.op("Squeeze", places, [0]), axis=axis)

    @_step(ANY)
    def computed_extent(self, x):
        axis, size = self.pick(range(x.rank)), self.computed_size()
        match self.pick(["head", "tail", "tile"]):
            case "head":
                out = self.op("Slice", x, [0], size, [axis])
            case "tail":
                out = self.op("Slice", x, self.op("Neg", size), [1 << 40], [axis])
            case _:
                before, after = (self.number([1] * n, "int64") for n in (axis, x.rank - axis - 1))
                out = self.op("Tile", x, self.op("Concat", before, size, after, axis=0))
        return self.shaped(out, (*x.shape[:axis], f"{out.name}_size", *x.shape[axis + 1 :]))

    @_step(ANY)
    def computed_branch(self, x):
        name, condition = f"v{len(self.nodes)}", self.op("Less", self.computed_size(), [4])

        def branch(operator):
            node = helper.make_node(operator, [x.name], [result := f"{name}_{operator}"])
            return helper.make_graph([node], result, [], [onnx.ValueInfoProto(name=result)])

        branches = {"then_branch": branch("Abs"), "else_branch": branch("Neg")}
        self.nodes.append(helper.make_node("If", [condition.name], [f"{name}_if"], **branches))
        self.computed.append(x._replace(name=f"{name}_if"))
        return self.computed[-1]

    # Moving elements

    @_step(ANY, 3)
    def transpose(self, x):
        x = self.op("Transpose", x, perm=self.order(x))
        return self.reshape(x) if self.chance(4) else x

    @_step(ANY, 2)
    def reshape(self, x):
        last = x.shape[-1]
        match self.pick(["join", "rows", "split", "unsqueeze", "squeeze"]):
            case "join":
                return self.op("Reshape", x, [0] * (x.rank - 2) + [-1])
            case "rows" if isinstance(last, int):
                return self.op("Reshape", x, self.pick([[-1, last], [1, -1, last]]))
            case "split" if isinstance(last, int) and last % 2 == 0:
                return self.op("Reshape", x, [0] * (x.rank - 1) + [2, last // 2])
            case "squeeze" if 1 in x.shape:
                return self.op("Squeeze", x, [x.shape.index(1)])
        return self.op("Unsqueeze", x, [self.pick(range(x.rank + 1))])

    @_step(ANY)
    def expand(self, x):
        x = self.op("Expand", x, [3 if size == 1 else 1 for size in x.shape])
        return self.pick([self.reshape, self.binary])(x) if self.chance(2) else x

    @_step(ANY)
    def slice(self, x):
        start, end, step = self.pick([(0, 2, 1), (0, 99, 1), (-1, -99, -1), (0, 99, 2)])
        return self.op("Slice", x, [start], [end], self.order(x)[:1], [step])

    @_step(ANY)
    def concat(self, x):
        other = self.partner(x)
        parts = [x, other if other.shape == x.shape else self.like(x)][:: self.pick([1, -1])]
        return self.op("Concat", *parts[: self.pick([1, 2, 2, 2])], axis=self.pick([0, 1, -1]))

    @_step(ANY)
    def pad(self, x):
        pads = [self.pick([0, 1]) * (axis > 1 or self.chance(4)) for axis in [*range(x.rank)] * 2]
        return self.op("Pad", x, pads, self.pick([0, 0, 1]))

    @_step(ANY)
    def lookup(self, x):
        """From a table that a product reads too, as tied embeddings are."""
        table = self.weight(x.shape[-1], x.shape[-1], depth=x.shape[-1])
        x = self.op("Add", x, self.op("Gather", table, [0]))
        return x if self.dtype == "int32" else self.op("MatMul", x, self.op("Transpose", table))

    @_step(ANY)
    def reverse_sequence(self, x):
        batch, steps = x.shape[:2]
        _require(isinstance(steps, int))
        lengths = self.op("Expand", [self.pick(range(steps)) + 1], self.op("Shape", x, end=1))
        lengths = self.shaped(lengths, [batch])
        return self.op("ReverseSequence", x, lengths, batch_axis=0, time_axis=1)

    # Reductions and norms

    @_step((*FLOATS, "int64"))
    def reduce(self, x):
        operator = self.pick(["ReduceMax", "ReduceMean"]) if self.dtype in FLOATS else "ReduceSum"
        axes = self.order(x)[: self.pick([1, 2])]
        return self.op(operator, x, axes, keepdims=self.pick([0, 1]))

    @_step(FLOATS, 2)
    def norm(self, x):
        op, axes = self.op, [[-1], [-1], [-1], [1], [-2, -1]]
        first = self.pick(axes)
        if self.chance(2):
            x = op("Sub", x, op("ReduceMean", x, first))
        squares = op("Pow", x, 2) if self.chance(2) else op("Mul", x, x)
        mean = op("ReduceMean", squares, self.pick([first, first, self.pick(axes)]))
        x = op("Div", x, op("Sqrt", op("Add", mean, 0.1)))
        for operator in self.pick([(), ("Mul",), ("Mul", "Add"), ("Add", "Mul")]):
            x = self.either_way(operator, x, self.along(x))
        return x

    @_step(SINGLES)
    def channel_norm(self, x):
        terms = [self.weight(x.shape[1]) for _ in range(3)]
        if x.rank > 2 and self.chance(2):
            return self.op("InstanceNormalization", x, *terms[:2], epsilon=0.1)
        return self.op("BatchNormalization", x, *terms, self.number(np.full(x.shape[1], 1.7)))

    # Products and windows

    def epilogue(self, x, source):
        """Some of what can be fused into a product, in any order."""
        for _ in range(self.pick([0, 1, 2, 3])):
            match self.pick(["Add", "Mul", "Sub", "activation", "residual"]):
                case "activation" if self.dtype in FLOATS:
                    x = self.pick([self.unary, self.clip, self.activation])(x)
                case "residual" if x.shape == source.shape:
                    x = self.either_way(self.pick(["Add", "Add", "Sub"]), x, source)
                case "Add" | "Mul" | "Sub" as operator:
                    x = self.either_way(operator, x, self.along(x))
        return x

    def dense(self, x, columns):
        depth = x.shape[-1]
        if self.chance(3):
            weight = self.op("Transpose", self.weight(columns, depth, depth=depth))
        else:
            weight = self.weight(depth, columns, depth=depth)
        return self.op("MatMul", x, weight)

    @_step((*FLOATS, "int64"), 3)
    def product(self, x):
        return self.epilogue(self.dense(x, self.pick([x.shape[-1], x.shape[-1], 1, 4])), x)

    @_step(FLOATS)
    def flattened_gemm(self, x):
        depth = x.shape[-1]
        weight, bias = self.weight(depth, depth, depth=depth), self.weight(depth)
        rows = self.op("Reshape", x, [-1, depth])
        attrs = {"transB": self.pick([0, 1]), "alpha": self.pick([1.0, 1.0, 0.5])}
        result = self.op(
            "Reshape", self.op("Gemm", rows, weight, bias, **attrs), self.op("Shape", x)
        )
        return self.epilogue(self.shaped(result, x.shape), x)

    @_step((*FLOATS, "int64"))
    def split_product(self, x):
        both, cut = self.dense(x, 8), self.pick([4, 4, 3])
        both = self.op("Add", both, self.weight(8)) if self.chance(3) else both
        halves = (self.op("Slice", both, [start], [start + 4], [-1]) for start in (0, cut))
        return self.op("Sub", *halves)

    @_step(SINGLES, 3)
    def convolution(self, x):
        _require(x.rank > 2 and isinstance(channels := x.shape[1], int))
        size, count, source = self.pick([1, 3]), x.rank - 2, x
        window, pads = [size] * count, [size // 2] * 2 * count
        if self.chance(4):
            x, pads = self.op("Pad", x, [0, 0, *pads[:count]] * 2, self.pick([0, 0, 1])), None
        if self.chance(6):
            weight = self.weight(channels, channels, *window, depth=channels * size**count)
            return self.epilogue(self.op("ConvTranspose", x, weight, pads=pads), source)
        groups, outputs = self.pick([(1, channels), (1, channels), (1, 1), (channels, channels)])
        weight = self.weight(outputs, channels // groups, *window, depth=channels * size**count)
        bias = self.pick([(), (self.weight(outputs),)])
        result = self.op("Conv", x, weight, *bias, group=groups, pads=pads)
        if pads and outputs == channels:
            result = self.shaped(result, x.shape)
        return self.epilogue(result, source)

    @_step(SINGLES, 2)
    def mobile_block(self, x):
        """Expands, filters each channel, squeezes and excites, and projects."""
        _require(x.rank > 2 and isinstance(x.shape[1], int))
        wide, count = self.pick([4, 16, 20]), x.rank - 2

        def layer(x, outputs, size=1, groups=1):
            inputs = x.shape[1] // groups
            weight = self.weight(outputs, inputs, *[size] * count, depth=inputs * size**count)
            pads = [size // 2] * 2 * count
            result = self.op("Conv", x, weight, self.weight(outputs), group=groups, pads=pads)
            return self.shaped(result, (x.shape[0], outputs, *x.shape[2:]))

        def activated(x):
            x = self.hard_swish(x) if self.chance(2) else self.op("Relu", x)
            for operator in self.pick([(), ("Mul", "Add"), ("Sub", "Mul")]):
                x = self.either_way(operator, x, self.along(x))
            return x

        y = activated(layer(activated(layer(x, wide)), wide, 3, wide))
        gate = layer(self.op("Relu", layer(self.op("GlobalAveragePool", y), 2)), wide)
        y = self.either_way("Mul", y, self.op(self.pick(["HardSigmoid", "Sigmoid"]), gate))
        return self.epilogue(layer(y, x.shape[1], self.pick([1, 1, 3])), x)

    @_step(SINGLES)
    def pool(self, x):
        _require(x.rank > 2)
        if self.chance(3):  # squeeze and excite
            return self.either_way("Mul", x, self.op("Sigmoid", self.op("GlobalAveragePool", x)))
        window = {"kernel_shape": [3] * (x.rank - 2), "pads": [1] * 2 * (x.rank - 2)}
        return self.op(self.pick(["MaxPool", "AveragePool"]), x, **window)

    @_step(SINGLES)
    def p_norm(self, x):
        _require(x.rank == 4)
        if self.chance(2):
            return self.op("LRN", x, size=3, alpha=0.5)
        return self.op("LpPool", x, kernel_shape=[3, 3], pads=[1] * 4, p=self.pick([1, 2, 3]))

    @_step(SINGLES)
    def sample(self, x):
        _require(x.rank == 4)
        if self.chance(2):
            grid, padding = self.input((x.shape[0], 3, 4, 2)), self.pick(["zeros", "reflection"])
            return self.op("GridSample", x, grid, padding_mode=padding)
        boxes = self.number([[0.25, 0.5, 2.5, 3], [-1, 0, 1.5, 9]])
        return self.op("RoiAlign", x, boxes, [0, 0], output_height=3, output_width=4)

    @_step(SINGLES)
    def spectrum(self, x):
        """Of a power of two, since ONNX Runtime keeps only four digits at other lengths."""
        _require(x.rank < 4)
        length = self.number(self.pick([4, 8]), "int64")
        return self.op("DFT", self.op("Unsqueeze", x, [-1]), length, inverse=self.pick([0, 1]))

    @_step(SINGLES)
    def resize(self, x):
        _require(x.rank == 4)
        scales, nothing = self.number([1, 1, 2, 1], "float32"), self.number([], "float32")
        return self.op("Resize", x, nothing, scales, mode=self.pick(["nearest", "linear"]))

    @_step(SINGLES)
    def lstm(self, x):
        """Time comes first, so a model whose batch does has a transpose on either side."""
        _require(x.rank == 3 and isinstance(size := x.shape[-1], int))
        weights = (self.weight(1, 4 * size, size, depth=size) for _ in range(2))
        states = self.op(
            "LSTM", self.op("Transpose", x, perm=[1, 0, 2]), *weights, hidden_size=size
        )
        result = self.op("Transpose", self.op("Squeeze", states, [1]), perm=[1, 0, 2])
        return self.either_way("Add", x, result)

    # Attention

    @_step(FLOATS, 2)
    def attention(self, x):
        bounded = self.op("Tanh", x)
        return self.epilogue(self.attend(bounded, self.op("Tanh", self.like(x)), self.like(x)), x)

    @_step(FLOATS, 3)
    def attention_with_heads(self, x):
        _require(x.rank == 3)
        op, bounded, form = self.op, self.op("Tanh", x), self.pick(["plain", "grouped", "batched"])
        batch, length, _ = x.shape
        sizes = op("Shape", x, end=1), op("Shape", x, start=1, end=2)

        def regrouped(y, *shape):
            """The batch's size and the length are read from x."""
            parts = [sizes[0] if s == "B" else sizes[1] if s == "L" else [s] for s in shape]
            result = op("Reshape", y, op("Concat", *parts, axis=0))
            known = {"B": batch, "L": length, -1: f"{x.name}_heads"}
            return self.shaped(result, [known.get(size, size) for size in shape])

        def heads(count):
            y = op("Reshape", self.dense(bounded, 2 * count), [0, 0, count, 2])
            y = op("Transpose", y, perm=[0, 2, 1, 3])
            if count == 2:
                axis = self.pick([2, 2, 2, 1])
                y = regrouped(
                    op("Expand", op("Unsqueeze", y, [axis]), [2, 2, 1, 1]), "B", 4, "L", 2
                )
            return regrouped(y, -1, "L", 2) if form == "batched" else y

        count = 2 if form == "grouped" else 4
        result = self.attend(heads(4), heads(count), heads(count))
        if form == "batched":
            result = regrouped(result, "B", 4, "L", 2)
        result = op("Reshape", op("Transpose", result, perm=[0, 2, 1, 3]), [0, 0, 8])
        return self.epilogue(self.dense(result, x.shape[-1]), x)

    def attend(self, query, key, value):
        op = self.op
        key = op("Transpose", key, perm=[*range(key.rank - 2), key.rank - 1, key.rank - 2])
        if self.chance(3):
            query, key = op("Mul", query, 0.6), op("Mul", key, 0.6)
        scores = op("MatMul", query, key)
        for _ in range(self.pick([0, 1, 1, 2, 3])):
            scores = self.masked_or_scaled(scores)
        return op("MatMul", op("Softmax", scores, axis=self.pick([-1] * 5 + [-2])), value)

    def masked_or_scaled(self, scores):
        keys, lowest = scores.shape[-1], float(ml_dtypes.finfo(_numpy(self.dtype)).min)
        match self.pick(["scale", "add", "fill", "causal"]):
            case "scale":  # a lowest fill must stay finite, and stay low
                return self.op(*self.pick([("Mul", scores, 0.7), ("Div", scores, 2)]))
            case "add":
                mask = self.input(self.pick([(keys,), (keys, keys)]))
                if self.chance(2):
                    mask = self.op("Expand", mask, self.op("Shape", scores))
                return self.shaped(self.either_way("Add", scores, mask), scores.shape)
            case "causal":
                count = self.op("Squeeze", self.op("Shape", scores, start=-1))
                zero, one = self.number(0, "int64"), self.number(1, "int64")
                places = self.op("Range", zero, count, one)
                rows = self.pick([places, places, self.op("Add", places, one)])
                shown = self.op("LessOrEqual", places, self.op("Unsqueeze", rows, [1]))
                fill = self.pick([-math.inf, -math.inf, lowest])
                return self.shaped(self.op("Where", shown, scores, fill), scores.shape)
        return self.op("Where", self.input((keys,), "bool"), scores, self.pick([lowest, -20, 0]))

    # Quantised steps start from an input, since a computed tie may round either way.

    def dequantized(self, shape):
        terms = self.number(0.03), self.number(self.pick([0, 7]), "int8")
        x = self.input(shape)
        for _ in range(self.pick([1, 2])):
            x = self.op("DequantizeLinear", self.op("QuantizeLinear", x, *terms), *terms)
            x = self.op("Slice", x, [-1], [-99], [0], [-1]) if self.chance(3) else x
        return self.shaped(x, shape)

    def quantized_weight(self, *shape):
        _require(all(isinstance(size, int) for size in shape))
        axis = self.pick([0, 1])
        scale = self.number(self.pick([0.004, self.rng.random(shape[axis]) / 100]))
        whole = self.constant(self.random(shape, "int8", 100))
        return self.op("DequantizeLinear", whole, scale, axis=axis)

    @_step(("float32",), 2)
    def quantized(self, x):
        source = self.dequantized(x.shape)
        if x.rank > 2 and self.chance(2):
            weight = self.quantized_weight(x.shape[1], x.shape[1], *[1] * (x.rank - 2))
            result = self.shaped(self.op("Conv", source, weight), x.shape)
        else:
            result = self.op("MatMul", source, self.quantized_weight(x.shape[-1], x.shape[-1]))
        return self.op("Add", self.epilogue(result, x), x)

    @_step(("float32",))
    def integer_product(self, x):
        """As dynamic quantisation leaves it. The weights are small enough for any CPU's sums."""
        _require(isinstance(depth := x.shape[-1], int))
        weight = self.constant(self.random((depth, depth), "int8", 60))
        sums = self.op(
            "MatMulInteger", self.input(x.shape, "uint8"), weight, self.number(1, "uint8")
        )
        scale = self.op("Mul", self.input(()), self.pick([self.number(0.01), self.along(x)]))
        result = self.either_way("Mul", self.op("Cast", sums, to=_code("float32")), scale)
        return self.op("Add", self.op("Mul", result, 0.01), x)

    # What ONNX Runtime's optimisers and quantisers write

    @_step(("float32",), 2)
    def fused_product(self, x):
        _require(isinstance(depth := x.shape[-1], int))
        weight, attrs = self.weight(depth, depth, depth=depth), {"transB": self.pick([0, 1])}
        attrs["alpha"] = self.pick([1.0, 0.5])
        if x.rank == 2:
            attrs["activation"] = self.pick(["Relu", "Tanh", "Sigmoid"])
            result = self.microsoft("FusedGemm", x.shape, x, weight, self.weight(depth), **attrs)
        elif self.chance(2):
            result = self.microsoft("FusedMatMul", x.shape, x, weight, **attrs)
        else:
            _require(isinstance(channels := x.shape[1], int))
            weight = self.weight(channels, channels, *[1] * (x.rank - 2), depth=channels)
            operands = x, weight, self.weight(channels), *self.pick([[], [self.like(x)]])
            result = self.microsoft("FusedConv", x.shape, *operands, activation="Relu")
        return self.epilogue(result, x)

    @_step(("float32",), 2)
    def fused_attention(self, x):
        _require(x.rank == 3 and x.shape[2] in (4, 48))
        batch, length, width = x.shape
        bias, mask = self.weight(3 * width), None
        if self.chance(2):  # it shows every first key, since a row of padding is imprecise
            shown = self.op("Cast", self.input((batch, length), "bool"), to=_code("int32"))
            rest = self.op("Slice", shown, [1], [1 << 30], [1])
            mask = self.op("Pad", rest, [0, 1, 0, 0], self.number(1, "int32"))
            self.computed.remove(rest)  # it may be empty
        attrs = {"num_heads": self.pick([1, 2]), "unidirectional": self.pick([0, 1])}
        if self.chance(2):
            weight = self.weight(width, 3 * width, depth=width)
            return self.microsoft("Attention", x.shape, x, weight, bias, mask, **attrs)
        operands = x, self.like(x), self.like(x), bias, mask
        return self.microsoft("MultiHeadAttention", x.shape, *operands, **attrs)

    @_step(("float32",))
    def quantized_operator(self, x):
        """Its scales leave no sum near a tie."""
        _require(isinstance(depth := x.shape[-1], int))
        zero, scale = self.number(1, "uint8"), self.number(0.03)
        whole = self.op("QuantizeLinear", self.input(x.shape), scale, self.number(99, "uint8"))
        if self.chance(2):
            terms, out = (whole, scale, zero), (self.number(0.09), zero)
            other = self.constant(self.random((depth,), "uint8", 100)), scale, zero
            whole = self.microsoft("QLinearAdd", x.shape, *terms, *other, *out, dtype="uint8")
        weight = self.constant(self.random((depth, depth), "int8", 60))
        operands = whole, weight, scale, self.number(0.001), zero, None, self.weight(depth)
        result = self.microsoft("MatMulIntegerToFloat", x.shape, *operands)
        return self.op("Add", self.epilogue(result, x), x)
