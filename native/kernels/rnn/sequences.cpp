#include "kernels/rnn/sequences.h"

#include <algorithm>
#include <cstring>

namespace kernelserve {

using namespace recurrent;

Batch::Batch(const RecurrentShape& shape, const Arguments& arguments)
    : shape_(shape),
      lengths_(arguments.has(kLengths) ? arguments[kLengths].as<Index>() : nullptr),
      steps_(shape.steps.value_or(arguments[kX].bytes / (shape.inputs * item_size(shape.x)))) {}

std::optional<std::string> Batch::mistake() const {
  const auto x_has = [&] {
    return "x has " + std::to_string(steps_) + (is_packed() ? " rows" : " steps");
  };
  Index total = 0;
  for (Index number = 0; number < shape_.sequences; ++number) {
    if (length(number) < 0 || length(number) > steps_) {
      return "lengths must lie in [0, " + std::to_string(steps_) + "] since " + x_has() +
             ", but element " + std::to_string(number) + " is " + std::to_string(length(number));
    }
    total += length(number);
  }
  if (is_packed() && total != steps_) {
    return "lengths add up to " + std::to_string(total) + ", but " + x_has();
  }
  return std::nullopt;
}

Batch Batch::checked(const RecurrentShape& shape, const Arguments& arguments) {
  const Batch batch(shape, arguments);
  if (const auto mistake = batch.mistake()) throw InvalidValue(*mistake);
  return batch;
}

void Batch::list(Index call, std::vector<Sequence>& sequences) const {
  const Index row_step = is_packed() ? 1 : padded_row(0, 1);
  for (Index number = 0, total = 0; number < shape_.sequences; total += length(number++)) {
    Sequence each{call, number, length(number), is_packed() ? total : padded_row(number, 0),
                  row_step};
    if (shape_.reverse) {
      each.first_row = each.row(each.length - 1);
      each.row_step = -row_step;
    }
    sequences.push_back(each);
  }
}

void Batch::fill_padding(Target output, Index width, std::uint8_t byte) const {
  if (is_packed() || !output.data) return;
  for (Index number = 0; number < shape_.sequences; ++number) {
    for (Index position = length(number); position < steps_; ++position) {
      std::memset((output + padded_row(number, position) * width).data, byte,
                  width * item_size(output.dtype));
    }
  }
}

Sequences::Sequences(const std::vector<const Batch*>& batches) {
  Index call = 0;
  for (const Batch* batch : batches) batch->list(call++, ranked_);
  std::stable_sort(ranked_.begin(), ranked_.end(),
                   [](const Sequence& a, const Sequence& b) { return a.length > b.length; });
}

Index Sequences::running(Index step) const {
  return std::partition_point(ranked_.begin(), ranked_.end(),
                              [&](const Sequence& each) { return each.length > step; }) -
         ranked_.begin();
}

}  // namespace kernelserve
