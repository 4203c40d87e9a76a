// A row is measured in one pass and written in a second, while it is still in the cache.
//
// The sums are doubles, and are of the distances from the row's first element. So a large mean
// does not cancel the variance, no square overflows, and a constant row gives exactly the bias.
#include "kernels/norm/norms.h"

#include <cmath>

#include "core/threads.h"

namespace kernelserve {
namespace {

// A longer row is cut into pieces of this size, which the workers share.
constexpr Index kPiece = 32768;

class Norm final : public Kernel {
 public:
  Norm(const NormShape& shape, float epsilon)
      : shape_(shape),
        epsilon_(epsilon),
        rows_(shape.samples * shape.groups),
        columns_(shape.channels * shape.positions),
        pieces_(ceil_div(columns_, kPiece)),
        piece_(std::min(columns_, kPiece)) {}

  const char* run(Arguments& arguments) const override {
    const Target out = arguments.allocate(0, shape_.out, rows_ * columns_);
    const Scratch scratches(piece_ * sizeof(float));
    // Calls body(piece, its number) on every piece of every row.
    const auto for_each_piece = [&](const auto& body) {
      parallel_for(rows_ * pieces_, 2 * (piece_ + 32) * kCostPerElement,
                   [&](Index begin, Index end, int worker) {
                     for (Index number = begin; number < end; ++number) {
                       body(
                           read(arguments[0].source(shape_.x), number, scratches.of<float>(worker)),
                           number);
                     }
                   });
    };

    if (pieces_ == 1) {
      for_each_piece([&](const Piece& row, Index) { write(arguments, row, measure(row), out); });
    } else {
      std::vector<Deviations> parts(rows_ * pieces_), totals(rows_);
      for_each_piece([&](const Piece& piece, Index number) { parts[number] = measure(piece); });
      for (Index number = 0; number < rows_ * pieces_; ++number) {
        totals[number / pieces_].sum += parts[number].sum;
        totals[number / pieces_].squares += parts[number].squares;
      }
      for_each_piece(
          [&](const Piece& piece, Index) { write(arguments, piece, totals[piece.row], out); });
    }
    return shape_.centered ? "kernelserve:group_norm" : "kernelserve:rms_norm";
  }

  Index scratch_bytes() const override {
    const Index sums = pieces_ == 1 ? 0 : rows_ * (pieces_ + 1);
    return thread_count() * piece_ * sizeof(float) + sums * sizeof(Deviations);
  }

 private:
  struct Piece {
    Index row, first, size;
    const float* x;
    float origin;  // of the row's deviations
    float* scratch;
  };

  Piece read(Source x, Index number, float* scratch) const {
    const Index row = number / pieces_, first = number % pieces_ * kPiece;
    const Index size = std::min(kPiece, columns_ - first);
    const float origin = shape_.centered ? *as_floats(x + row * columns_, 1, scratch) : 0;
    const float* values = as_floats(x + (row * columns_ + first), size, scratch);
    return {row, first, size, values, origin, scratch};
  }

  static Deviations measure(const Piece& piece) {
    return microkernels().deviations(piece.x, piece.size, piece.origin);
  }

  void write(const Arguments& arguments, const Piece& piece, Deviations row, Target out) const {
    const double offset = shape_.centered ? row.sum / columns_ : 0, mean = piece.origin + offset;
    const double variance = std::max(row.squares / columns_ - offset * offset, 0.0);
    const auto rounded = static_cast<float>(mean);
    const Normalization terms{rounded, static_cast<float>(mean - rounded),
                              static_cast<float>(1 / std::sqrt(variance + epsilon_))};

    const Index channel =
        piece.row % shape_.groups * shape_.channels + piece.first / shape_.positions;
    const auto from_channel = [&](int input) {
      return arguments.has(input) ? arguments[input].as<float>() + channel : nullptr;
    };
    const Target to = out + (piece.row * columns_ + piece.first);
    float* result = floats_for(to, piece.scratch);
    microkernels().normalize(
        piece.x, terms,
        {from_channel(1), from_channel(2), shape_.positions, piece.first % shape_.positions},
        result, piece.size);
    store_floats(result, to, piece.size);
  }

  NormShape shape_;
  float epsilon_;
  Index rows_, columns_, pieces_, piece_;
};

}  // namespace

KernelPtr make_norm(const NormShape& shape, float epsilon) {
  return std::make_shared<Norm>(shape, epsilon);
}

}  // namespace kernelserve
