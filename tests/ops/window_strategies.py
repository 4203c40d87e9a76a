"""Hypothesis strategies for windows that slide."""

from hypothesis import strategies as st

from ops.strategies import mostly

channel_counts = st.sampled_from([3, 1, 2, 8, 16, 17, 24, 33, 64])


def laid_out(shape, channels_last):
    return (shape[0], *shape[2:], shape[1]) if channels_last else tuple(shape)


@st.composite
def windows(draw):
    """Spatial sizes, a kernel that fits them once they are padded, and the window's attributes."""
    rank = draw(st.sampled_from([2, 1, 2, 3]))

    def each(choices, count=rank):
        return draw(st.lists(st.sampled_from(choices), min_size=count, max_size=count))

    kernel = each([3, 1, 2, 3, 5][: 4 if rank == 3 else 5])
    stride, dilation = each([1, 1, 2, 2, 3]), each([1, 1, 1, 2, 3])
    pads = each([0, 1, 1, 2, 0, 1, 4], 2 * rank)
    padding = draw(mostly(pads, st.sampled_from(["same", "same_lower", "valid"])))
    given = pads if padding is pads else [0] * 2 * rank
    spare = each({1: [0, 5, 130, 1100], 2: [0, 1, 6, 13, 40], 3: [0, 1, 4, 9]}[rank])
    sizes = [
        max((kernel[i] - 1) * dilation[i] + 1 - given[i] - given[rank + i], 1) + spare[i]
        for i in range(rank)
    ]
    attrs = {"stride": stride, "dilation": dilation, "padding": padding}
    return sizes, kernel, attrs | {"channels_last": draw(st.booleans())}


@st.composite
def groupings(draw):
    """The number of groups, and the input and output channels of each."""
    return draw(
        st.tuples(st.just(1), channel_counts, channel_counts)
        | st.tuples(channel_counts, st.just(1), st.sampled_from([1, 1, 2]))
        | st.tuples(st.sampled_from([2, 3]), *[st.sampled_from([4, 3, 8, 16, 17])] * 2)
    )
