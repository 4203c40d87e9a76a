// Eigen's FFT does the transforms. It cannot pause, and takes quadratic time in a large prime
// factor, so such lengths are first reduced to short ones with small factors.
#include "kernels/signal/fft.h"

#include <cmath>
#include <complex>

#define EIGEN_MPL2_ONLY
#define EIGEN_NO_IO
#include <unsupported/Eigen/FFT>

#include "core/threads.h"

namespace kernelserve {
namespace {

using Complex = std::complex<double>;

constexpr Index kLongestDirect = 1 << 14;  // under a millisecond
constexpr Index kLargestFactor = 23;

bool has_small_factors(Index length) {
  for (Index factor = 2; factor <= kLargestFactor; ++factor) {
    while (length % factor == 0) length /= factor;
  }
  return length == 1;
}

// Calls body(i) for each i, and may pause in between.
template <class Body>
void for_each(Index count, const Body& body) {
  in_stages(count, kLongestDirect, [&](Index at, Index end) {
    for (; at < end; ++at) body(at);
  });
}

// exp(-2πi part / whole)
Complex twiddle(Index part, Index whole) { return std::polar(1.0, -2 * M_PI * part / whole); }

Block complexes(Index count) { return Block(count * sizeof(Complex)); }

// Forward transforms of one length, on one thread. Tables are made once, by the first.
class Transform {
 public:
  explicit Transform(Index length) : length_(length) {}

  // `x` is overwritten.
  void operator()(Complex* x, Complex* out) {
    if (has_small_factors(length_)) return mixed_radix(x, out, length_);
    bluestein(x, out);
  }

 private:
  // A long transform is those of a matrix's columns, and then of its rows: the four-step FFT.
  void mixed_radix(Complex* x, Complex* out, Index length) {
    if (length == 1) return void(*out = *x);
    if (length <= kLongestDirect) return eigen_.fwd(out, x, length);
    Index rows = static_cast<Index>(std::sqrt(length));
    while (length % rows != 0) --rows;
    const Index columns = length / rows;
    std::vector<Complex> line(columns), result(columns);
    in_stages(columns, 1, [&](Index column, Index) {
      for (Index row = 0; row < rows; ++row) line[row] = x[row * columns + column];
      mixed_radix(line.data(), result.data(), rows);
      for (Index row = 0; row < rows; ++row) {
        x[row * columns + column] = result[row] * twiddle(row * column, length);
      }
    });
    in_stages(rows, 1, [&](Index row, Index) {
      mixed_radix(x + row * columns, result.data(), columns);
      for (Index column = 0; column < columns; ++column) out[column * rows + row] = result[column];
    });
  }

  // The transform as a convolution with a chirp, which any longer power of two can do.
  void bluestein(const Complex* x, Complex* out) {
    Index padded = 1;
    while (padded < 2 * length_ - 1) padded *= 2;
    const bool is_first = !memory_;
    if (is_first) memory_ = std::make_unique<Block>((3 * padded + length_) * sizeof(Complex));
    Complex *a = memory_->data<Complex>(), *b = a + padded;
    Complex *filter = b + padded, *chirp = filter + padded;
    if (is_first) {
      Index square = 0;  // of i, modulo the chirp's period
      for_each(length_, [&](Index i) {
        chirp[i] = twiddle(square, 2 * length_);
        square = (square + 2 * i + 1) % (2 * length_);
      });
      for_each(padded, [&](Index i) {
        const Index distance = std::min(i, padded - i);
        a[i] = distance < length_ ? std::conj(chirp[distance]) / double(padded) : 0;
      });
      mixed_radix(a, filter, padded);
    }
    for_each(padded, [&](Index i) { a[i] = i < length_ ? x[i] * chirp[i] : 0; });
    mixed_radix(a, b, padded);
    for_each(padded, [&](Index i) { a[i] = std::conj(b[i] * filter[i]); });
    mixed_radix(a, b, padded);
    for_each(length_, [&](Index i) { out[i] = std::conj(b[i]) * chirp[i]; });
  }

  Index length_;
  Eigen::FFT<double> eigen_;
  std::unique_ptr<Block> memory_;
};

template <class T>
class Fft final : public Kernel {
 public:
  Fft(Index outer, SignalShape given, Index inner, Index length, SignalShape made, bool inverse,
      DType dtype)
      : outer_(outer),
        inner_(inner),
        length_(length),
        given_(given),
        made_(made),
        inverse_(inverse),
        dtype_(dtype) {}

  const char* run(Arguments& arguments) const override {
    const Index signals = outer_ * inner_, count = signals * made_.first * made_.second;
    T* out = static_cast<T*>(arguments.allocate(0, dtype_, count).data);
    const Index cost = length_ * (has_small_factors(length_) ? 256 : 2048) * kCostPerElement;
    parallel_rows(signals, cost, [&](Index begin, Index end, int) {
      Transform transform(length_);
      const Block signal = complexes(length_), spectrum = complexes(length_);
      for (Index at = begin; at < end; ++at) {
        load(arguments[0].as<T>() + start_of(at, given_), signal.data<Complex>());
        transform(signal.data<Complex>(), spectrum.data<Complex>());
        store(spectrum.data<Complex>(), out + start_of(at, made_));
      }
    });
    return "eigen:fft";
  }

  Index scratch_bytes() const override {
    const Index each = (has_small_factors(length_) ? 3 : 16) * length_ * sizeof(Complex);
    return each * std::min<Index>(thread_count(), outer_ * inner_);
  }

 private:
  Index start_of(Index signal, SignalShape shape) const {
    return (signal / inner_ * shape.first * inner_ + signal % inner_) * shape.second;
  }

  // The inverse transform is the conjugate of the forward one of the conjugate.
  void load(const T* x, Complex* signal) const {
    for_each(length_, [&](Index i) {
      const bool is_mirrored = made_.second == 1 && 2 * i > length_;
      const Index source = is_mirrored ? length_ - i : i;
      if (source >= given_.first) return void(signal[i] = 0);
      const T* element = x + source * inner_ * given_.second;
      const double imaginary = given_.second == 2 ? element[1] : 0;
      signal[i] = {element[0], inverse_ != is_mirrored ? -imaginary : imaginary};
    });
  }

  void store(const Complex* spectrum, T* out) const {
    for_each(made_.first, [&](Index i) {
      const Complex value = inverse_ ? std::conj(spectrum[i]) / double(length_) : spectrum[i];
      T* element = out + i * inner_ * made_.second;
      element[0] = static_cast<T>(value.real());
      // These two bins of a real signal are real. Rounding would give them a phase of π or -π.
      const bool is_real = given_.second == 1 && (i == 0 || 2 * i == length_);
      if (made_.second == 2) element[1] = is_real ? 0 : static_cast<T>(value.imag());
    });
  }

  Index outer_, inner_, length_;
  SignalShape given_, made_;
  bool inverse_;
  DType dtype_;
};

}  // namespace

KernelPtr make_fft(Index outer, SignalShape given, Index inner, Index length, SignalShape made,
                   bool inverse, DType dtype) {
  if (length < 1 || made.first > length) throw std::invalid_argument("the FFT is too short");
  if (dtype == DType::float64) {
    return std::make_shared<Fft<double>>(outer, given, inner, length, made, inverse, dtype);
  }
  return std::make_shared<Fft<float>>(outer, given, inner, length, made, inverse, dtype);
}

}  // namespace kernelserve
