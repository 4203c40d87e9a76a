"""Puts a quantised model's matmuls and convolutions on the integer kernels."""

from __future__ import annotations

from kernelserve.ir import sizes
from kernelserve.ir.graph import Node, Value
from kernelserve.ops.quantization import BYTE_DTYPES

from ..elementwise import is_elementwise
from ..patterns import reading
from ..rewriter import Rewriter, rule
from .products import open_product
from .simplify import moved

_DEEPEST = 1 << 15  # the largest K whose sums every integer kernel keeps exact


_DEQUANTIZING = ((("multiply", 0, 1),), (("subtract", 0, 1), ("multiply", 3, 2)))


def _terms(g: Rewriter, real: Value, name: str, axis: int | None) -> dict[str, Value] | None:
    """The 8-bit tensor behind a real one, its scale and its zero point, as the inputs `name...`.
    Those may vary along `axis`, which counts from the end."""
    if real.dtype != "float32" or not (node := g.producer(real, "dequantize", "formula")):
        return None
    if node.operator.name == "dequantize":
        whole, zero, scale = node["x"], node.get("x_zero_point"), node.get("x_scale")
    elif (
        node.attr("code") in _DEQUANTIZING and len(node.inputs["xs"]) == len(node.attr("code")) + 1
    ):
        whole, *zeros, scale = node.inputs["xs"]
        zero = zeros[0] if zeros else None
    else:
        return None
    if whole.dtype not in BYTE_DTYPES or whole.shape != real.shape:
        return None
    if zero and zero.dtype != whole.dtype:
        return None
    terms = {f"{name}_zero_point": zero, f"{name}_scale": scale}
    for term in filter(None, terms.values()):
        if any(size != 1 and at != axis for at, size in enumerate(term.shape, -term.rank)):
            return None
    return {name: whole} | {role: g.reshape(v, (-1,)) for role, v in terms.items() if v}


@rule("matmul", needs=["dequantize", "formula"])
def integer_product(g: Rewriter, node: Node) -> Value | None:
    if any(role.endswith(("scale", "point")) for role in node.inputs) or node["y"].rank < 2:
        return None
    depth = node["y"].shape[-1 if node.attr("transpose_y") else -2]
    x = _terms(g, node["x"], "x", None)
    y = _terms(g, node["y"], "y", -2 if node.attr("transpose_y") else -1)
    if not x or not y or sizes.exceeds(depth, _DEEPEST):
        return None
    return g.amend(node, **x, **y, out_dtype=node.out.dtype)


@rule("matmul", needs=["weight_columns"])
def block_product(g: Rewriter, node: Node) -> Value | None:
    """Multiplies by a weight's codes, where the graph dequantises its blocks first."""
    view = None if node.attr("transpose_y") else moved(g, node["y"], "transpose")
    table = g.producer(view["x"] if view else node["y"], "weight_columns")
    if not table or "indices" in table.inputs or not (view or node.attr("transpose_y")):
        return None
    if node.inputs.keys() - {"x", "y", "bias"} or node.attrs.keys() - {"transpose_y"}:
        return None
    bias, parts = node.get("bias"), {role: table[role] for role in table.inputs}
    if node["x"].dtype != "float32" or (bias and bias.shape != node.out.shape[-1:]):
        return None
    layout = {name: table.attr(name) for name in ("k", "n", "bits", "block_size")}
    return g.add("block_matmul", x=node["x"], **parts, bias=bias, **layout)


@rule("conv", needs=["dequantize", "formula"])
def integer_convolution(g: Rewriter, node: Node) -> Value | None:
    if any(role.endswith(("scale", "point")) for role in node.inputs):
        return None
    x = _terms(g, node["x"], "x", None)
    weight = _terms(g, node["weight"], "weight", -node["weight"].rank)
    return g.amend(node, **x, **weight, out_dtype=node.out.dtype) if x and weight else None


@rule("multiply", needs=["cast"])
def scaled_sums(g: Rewriter, node: Node) -> Value | None:
    """Dynamic quantisation's cast(integer matmul) * (x's scale * the weight's)."""
    function, operands = reading(g, node.out)
    if function != "multiply" or node.out.dtype != "float32":
        return None
    for real, scale in operands, operands[::-1]:
        cast = g.sole(real, "cast")
        product = cast and g.sole(cast["x"], "matmul", "conv")
        if not product or (real.dtype, product.out.dtype) != ("float32", "int32"):
            continue
        weight = "y" if product.operator.name == "matmul" else "weight"
        if not product.inputs.keys() <= {"x", weight, "x_zero_point", f"{weight}_zero_point"}:
            continue
        if {product["x"].dtype, product[weight].dtype} - BYTE_DTYPES or product.attr("activation"):
            continue
        function, factors = reading(g, scale)
        for first, *rest in (factors, factors[::-1]) if function == "multiply" else ([scale],):
            is_per_column = weight == "y" and product["y"].rank > 1
            shapes = [(), (1,), *[real.shape[-1:]] * is_per_column]
            if first.shape in shapes[:2] and all(each.shape in shapes for each in rest):
                scales = {"x_scale": first, f"{weight}_scale": rest[0] if rest else None}
                return g.amend(product, **scales, out_dtype="float32")
    return None


@rule("quantize")
def quantized_result(g: Rewriter, node: Node) -> Value | None:
    product = open_product(g, node["x"])
    if not product or product.operator.name == "conv_transpose" or not is_elementwise(node):
        return None
    terms = {role: values[0] for role, values in node.inputs.items() if role != "x"}
    return g.amend(product, **terms, out_dtype=node.out.dtype) if "out_scale" in terms else None


@rule("quantize")
def round_trip(g: Rewriter, node: Node) -> Value | None:
    """Drops a quantize that undoes a dequantize with the same scale and zero point."""
    inner = g.producer(node["x"], "dequantize")
    if not inner or inner["x"].dtype != node.out.dtype or inner.out.dtype != "float32":
        return None
    if any(
        inner.get(f"x_{term}") is not node.get(f"out_{term}") for term in ("scale", "zero_point")
    ):
        return None
    scale = g.number(node["out_scale"]) if "out_scale" in node.inputs else 1
    return inner["x"] if scale and 1e-30 < abs(scale) < 1e30 else None


@rule("reshape", "transpose", "slice", needs=["dequantize"])
def move_bytes(g: Rewriter, node: Node) -> Value | None:
    """Leaves dequantising until last, where a matmul can take it in."""
    inner = g.producer(node["x"], "dequantize")
    if not inner or not is_elementwise(inner) or not moved(g, node.out):
        return None
    return g.amend(inner, x=g.amend(node, x=inner["x"], out_dtype=inner["x"].dtype))


RULES = (integer_product, block_product, integer_convolution, scaled_sums, round_trip, move_bytes)
AFTER_LAYOUT = (quantized_result,)
