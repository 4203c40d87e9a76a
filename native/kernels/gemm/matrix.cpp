#include "kernels/gemm/matrix.h"

#include <algorithm>
#include <cstring>

#include "microkernels/microkernels.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace kernelserve {
namespace {

// Rows at least this long are worth a call to memcpy.
constexpr Index kLongRowBytes = 32;
// A square of this side uses whole cache lines on both sides of a transposition.
constexpr Index kSquare = 16;

template <class T>
void copy_square(const T* from, Strides in, T* to, Strides out, Index rows, Index columns) {
#ifdef __SSE2__
  if (sizeof(T) == 4 && in.row == 1 && out.column == 1 && rows % 4 == 0 && columns % 4 == 0) {
    for (Index row = 0; row < rows; row += 4) {
      for (Index column = 0; column < columns; column += 4) {
        __m128 v[4];
        for (int i = 0; i < 4; ++i) std::memcpy(&v[i], from + row + (column + i) * in.column, 16);
        _MM_TRANSPOSE4_PS(v[0], v[1], v[2], v[3]);
        for (int i = 0; i < 4; ++i) std::memcpy(to + (row + i) * out.row + column, &v[i], 16);
      }
    }
    return;
  }
#endif
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      std::memcpy(to + row * out.row + column * out.column,
                  from + row * in.row + column * in.column, sizeof(T));
    }
  }
}

template <class T>
void copy_as(const void* from_data, Strides in, void* to_data, Strides out, Index rows,
             Index columns) {
  const auto* from = static_cast<const T*>(from_data);
  auto* to = static_cast<T*>(to_data);
  if (in.column == 1 && out.column == 1 && columns * Index{sizeof(T)} >= kLongRowBytes) {
    for (Index row = 0; row < rows; ++row) {
      std::memcpy(to + row * out.row, from + row * in.row, columns * sizeof(T));
    }
    return;
  }
  Index row = 0;
#ifdef __SSE2__
  // Three planes of an image become pixels. Each store's fourth lane is overwritten by the next.
  if (sizeof(T) == 4 && columns == 3 && in.row == 1 && out.row == 3 && out.column == 1) {
    for (; row + 4 < rows; row += 4) {
      __m128 v[4] = {};
      for (int i = 0; i < 3; ++i) std::memcpy(&v[i], from + row + i * in.column, 16);
      _MM_TRANSPOSE4_PS(v[0], v[1], v[2], v[3]);
      for (int i = 0; i < 4; ++i) std::memcpy(to + (row + i) * 3, &v[i], 16);
    }
  }
#endif
  for (; row < rows; row += kSquare) {
    for (Index column = 0; column < columns; column += kSquare) {
      copy_square(from + row * in.row + column * in.column, in,
                  to + row * out.row + column * out.column, out, std::min(kSquare, rows - row),
                  std::min(kSquare, columns - column));
    }
  }
}

}  // namespace

void copy_matrix(Source from, Strides in, void* to, Strides out, Index rows, Index columns) {
  switch (item_size(from.dtype)) {
    case 1:
      return copy_as<std::uint8_t>(from.data, in, to, out, rows, columns);
    case 2:
      return copy_as<std::uint16_t>(from.data, in, to, out, rows, columns);
    case 4:
      return copy_as<std::uint32_t>(from.data, in, to, out, rows, columns);
    default:
      return copy_as<std::uint64_t>(from.data, in, to, out, rows, columns);
  }
}

void convert_matrix(Source from, Strides strides, Target to, Index to_stride, Index rows,
                    Index columns) {
  if (strides.column == 1 && strides.row == columns && to_stride == columns) {
    microkernels().convert(from, to, rows * columns);
  } else if (from.dtype == to.dtype) {
    copy_matrix(from, strides, to.data, {to_stride, 1}, rows, columns);
  } else if (strides.column == 1) {
    for (Index row = 0; row < rows; ++row) {
      microkernels().convert(from + row * strides.row, to + row * to_stride, columns);
    }
  } else {
    constexpr Index kSide = 64;
    std::uint64_t scratch[kSide * kSide];
    for (Index row = 0; row < rows; row += kSide) {
      for (Index column = 0; column < columns; column += kSide) {
        const Index height = std::min(kSide, rows - row), width = std::min(kSide, columns - column);
        copy_matrix(from + (row * strides.row + column * strides.column), strides, scratch,
                    {kSide, 1}, height, width);
        convert_matrix({from.dtype, scratch}, {kSide, 1}, to + (row * to_stride + column),
                       to_stride, height, width);
      }
    }
  }
}

}  // namespace kernelserve
