// Conversion between dtypes. Integers never pass through a float, so they stay exact.
#include <algorithm>
#include <limits>
#include <type_traits>

#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/kernels.h"

namespace kernelserve {
namespace {

bool is_half(DType dtype) { return dtype == DType::bfloat16 || dtype == DType::float16; }

// Any byte but zero is true, so a bool is never read as C++'s.
enum class Flag : std::uint8_t {};

template <class Body>
void with_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::float64:
      return body(double{});
    case DType::int8:
      return body(std::int8_t{});
    case DType::uint8:
      return body(std::uint8_t{});
    case DType::int32:
      return body(std::int32_t{});
    case DType::int64:
      return body(std::int64_t{});
    case DType::boolean:
      return body(Flag{});
    case DType::float32:
      return body(float{});
    case DType::bfloat16:
    case DType::float16:
      throw std::logic_error("halves are widened first");
  }
}

// Floats truncate and saturate; integers wrap.
template <class To, class From>
To cast_one(From x) {
  if constexpr (std::is_same_v<From, Flag>) {
    return static_cast<To>(x != Flag{});
  } else if constexpr (std::is_same_v<To, Flag>) {
    return static_cast<Flag>(x != 0);
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (x >= static_cast<From>(Limits::max())) return Limits::max();
    return x == x ? static_cast<To>(std::max(x, static_cast<From>(Limits::min()))) : 0;
  } else {
    return static_cast<To>(x);
  }
}

void cast_span(Source from, Target to, Index count) {
  if (from.dtype == to.dtype || to.dtype == DType::float32 || is_half(to.dtype)) {
    microkernels().convert(from, to, count);
  } else if (is_half(from.dtype)) {
    constexpr Index kPiece = 1024;
    float scratch[kPiece];
    for (Index at = 0; at < count; at += kPiece) {
      const Index size = std::min(kPiece, count - at);
      cast_span(floats(as_floats(from + at, size, scratch)), to + at, size);
    }
  } else {
    with_type(from.dtype, [&](auto from_type) {
      with_type(to.dtype, [&](auto to_type) {
        using From = decltype(from_type);
        using To = decltype(to_type);
        const auto* in = static_cast<const From*>(from.data);
        std::transform(in, in + count, static_cast<To*>(to.data),
                       [](From x) { return cast_one<To>(x); });
      });
    });
  }
}

}  // namespace

KernelPtr make_cast(DType from, DType to) {
  return function_kernel("kernelserve:cast", [=](Arguments& arguments) {
    const Index count = arguments[0].bytes / item_size(from);
    const Source source = arguments[0].source(from);
    const Target out = arguments.allocate(0, to, count);
    parallel_spans(count, [&](Index at, Index size) { cast_span(source + at, out + at, size); });
  });
}

}  // namespace kernelserve
