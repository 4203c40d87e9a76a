"""What convolution and pooling share: images in either layout, and a window that slides on them."""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple

from kernelserve.errors import ServiceError

from .arguments import AnyArguments
from .inference import invalid_attribute, mismatch
from .schema import Attr, Input
from .shapes import Concrete, S, Shape
from .sizes import LARGEST, exceeds

_LARGEST_STEP = (1 << 31) - 1

X = Input("x", "`[batch, channels, ...]`, with 1 to 3 spatial dimensions")
CHANNELS_LAST = Attr(
    "channels_last",
    "flag",
    False,
    "`x` and all shaped like the result are `[batch, ..., channels]`",
    private=True,
)
DILATION = Attr("dilation", "axes", 1, "The distance between the window's elements")
PADDING = Attr(
    "padding",
    "padding",
    0,
    "One size, one for each spatial dimension, or all those before and then all those after. "
    "`same` pads as if the window were one element, with an odd one after; `same_lower` puts it "
    "before. `valid` is none",
    choices=("same", "same_lower", "valid"),
)


class Images(NamedTuple, Generic[S]):
    """A tensor's shape, whichever layout it has."""

    batch: S
    channels: S
    sizes: tuple[S, ...]
    channels_last: bool

    @property
    def shape(self) -> tuple[S, ...]:
        if self.channels_last:
            return (self.batch, *self.sizes, self.channels)
        return (self.batch, self.channels, *self.sizes)


class Axis(NamedTuple):
    """How a window slides along one spatial dimension, as microkernels/windows_table.h has it."""

    size: Any  # these three may be symbolic until a plan is built
    out: Any
    kernel: Any = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> Any:
        return (self.kernel - 1) * self.dilation + 1


class Window(NamedTuple):
    axes: tuple[Axis, ...]
    # "same" or "same_lower" if the padding follows from the sizes, and is not yet in the axes.
    automatic: str | None = None
    transposed: bool = False

    @property
    def out(self) -> Shape:
        return tuple(axis.out for axis in self.axes)

    @property
    def taps(self) -> Any:
        return math.prod(axis.kernel for axis in self.axes)

    def placed(self) -> tuple[Axis, ...]:
        """The axes with all their padding, for a kernel."""
        return tuple(map(self._placed, self.axes))

    def _placed(self, axis: Axis) -> Axis:
        steps, target = (axis.size, axis.out) if self.transposed else (axis.out, axis.size)
        reach = (steps - 1) * axis.stride + axis.extent
        if reach > LARGEST:
            raise ServiceError("too_large", f"the windows span {reach:,}, too much to address")
        if not self.automatic:
            return axis
        total = max(reach - target - axis.after, 0)  # `after` is less any output_padding
        before = total // 2 if self.automatic == "same" else total - total // 2
        return axis._replace(before=before, after=total - before)


def images_of(ctx: AnyArguments) -> Images[Any]:
    x, last = ctx["x"], ctx.attr("channels_last")
    if not 3 <= x.rank <= 5:
        layout = "[batch, ..., channels]" if last else "[batch, channels, ...]"
        raise mismatch(f"x must be {layout} with 1 to 3 spatial dimensions, but is {x}")
    if last:
        return Images(x.shape[0], x.shape[-1], x.shape[1:-1], True)
    return Images(x.shape[0], x.shape[1], x.shape[2:], False)


def per_axis(
    ctx: AnyArguments, name: str, count: int, *, least: int = 1, twice: bool = False
) -> Concrete:
    """An attribute with one entry for each spatial dimension, or with `twice` two."""
    given = ctx.attr(name)
    values: Concrete = given if isinstance(given, tuple) else (given,)
    shown = values[0] if len(values) == 1 else list(values)
    wanted = 2 * count if twice else count
    if len(values) not in (1, count, wanted):
        sides = f", or {wanted}: all those before and then all those after" if twice else ""
        raise invalid_attribute(
            f"{name} must be one number, or one for each of the {count} spatial dimensions "
            f"of x {ctx['x']}{sides}, but is {shown}"
        )
    if not all(least <= value <= _LARGEST_STEP for value in values):
        raise invalid_attribute(f"{name} must be from {least} to {_LARGEST_STEP:,}, but is {shown}")
    return values * (wanted // len(values))


def _declared(
    ctx: AnyArguments, sizes: Shape, kernel: Shape, stride: Concrete
) -> tuple[list[Axis], str | None]:
    """The axes as the attributes give them, with no outputs yet, and any automatic padding."""
    count, padding = len(sizes), ctx.attr("padding")
    named = isinstance(padding, str)
    pads = (0,) * 2 * count if named else per_axis(ctx, "padding", count, least=0, twice=True)
    fields = zip(
        kernel, stride, per_axis(ctx, "dilation", count), pads[:count], pads[count:], strict=True
    )
    axes = [Axis(size, 0, *each) for size, each in zip(sizes, fields, strict=True)]
    return axes, padding if named and padding != "valid" else None


def sliding(
    ctx: AnyArguments, sizes: Shape, kernel: Shape, stride: Concrete, *, ceil_mode: bool = False
) -> Window:
    """The window of a convolution or a pooling."""
    axes, automatic = _declared(ctx, sizes, kernel, stride)
    ceil_mode = ceil_mode and ctx.attr("padding") != "valid"
    for index, axis in enumerate(axes):
        slack = axis.after - axis.extent
        if ceil_mode:  # the last window may overhang, but may not start in the padding
            slack = min(slack + axis.stride - 1, -1)
        out = (axis.size + axis.before + (-1 if automatic else slack)) // axis.stride + 1
        if exceeds(-out, 0) or (out == 0 and exceeds(axis.size, 0)):
            raise mismatch(
                f"the window spans {[each.extent for each in axes]}, which does not fit x "
                f"{ctx['x']}: with padding, its spatial sizes are "
                f"{[each.before + each.size + each.after for each in axes]}"
            )
        axes[index] = axis._replace(out=out)
    return Window(tuple(axes), automatic)


def spreading(ctx: AnyArguments, sizes: Shape, kernel: Shape, stride: Concrete) -> Window:
    """The window of a transposed convolution, which slides on the result."""
    axes, automatic = _declared(ctx, sizes, kernel, stride)
    extras = per_axis(ctx, "output_padding", len(sizes), least=0)
    wanted = ctx.attr("output_size") and per_axis(ctx, "output_size", len(sizes), least=0)
    for index, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        if extra >= max(axis.stride, axis.dilation):
            raise invalid_attribute(
                f"output_padding {list(extras)} must be less than stride {list(stride)} or "
                f"dilation {[each.dilation for each in axes]}"
            )
        full = (axis.size - 1) * axis.stride + axis.extent + extra
        out = axis.size * axis.stride if automatic else full - axis.before - axis.after
        if exceeds(-out, 0):
            raise mismatch(
                f"padding takes {axis.before + axis.after} from spatial dimension {index} of the "
                f"result, but x {ctx['x']} gives only {full}"
            )
        axes[index] = axis._replace(out=wanted[index] if wanted else out, after=axis.after - extra)
    return Window(tuple(axes), automatic, transposed=True)
