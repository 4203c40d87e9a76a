// Elementwise formulas over any broadcast, evaluated a block at a time in float32.
//
// oneDNN's binary primitive is not used: it falls to a reference kernel for most broadcasts, and
// its maximum, minimum and exp lose NaN.
#include "core/threads.h"
#include "kernels/broadcast.h"

namespace kernelserve {
namespace {

constexpr int kDeepestStack = 16;
constexpr Index kRoom = Broadcast::kRoom;

class Map final : public Kernel {
 public:
  Map(const Formula& formula, const std::vector<DType>& dtypes, const std::vector<Shape>& shapes,
      const Shape& shape, DType out)
      : formula_(formula),
        dtypes_(dtypes),
        broadcast_(shapes, shape),
        count_(element_count(shape)),
        out_(out) {
    int depth = 0;
    for (const auto& term : formula) {
      const auto* function = std::get_if<Function>(&term);
      depth += !function ? 1 : is_binary(*function) ? -1 : 0;
      rooms_ = std::max(rooms_, depth);
      cost_ += function && !is_binary(*function) ? 4 * kCostPerElement : kCostPerElement / 2;
    }
    if (depth != 1 || rooms_ > kDeepestStack) throw std::logic_error("malformed formula");
    for (int input = 0; input < static_cast<int>(dtypes.size()); ++input) {
      spread_room_.push_back(broadcast_.case_of(input) == Broadcast::Case::spread ? rooms_++ : 0);
    }
  }

  const char* run(Arguments& arguments) const override {
    const Target out = arguments.allocate(0, out_, count_);
    const Scratch scratch(rooms_ * kRoom * sizeof(float));
    parallel_for(broadcast_.block_count(), broadcast_.block_size() * cost_,
                 [&](Index begin, Index end, int worker) {
                   Workspace workspace{scratch.of<float>(worker), Shape(dtypes_.size(), -1)};
                   for (Index block = begin; block < end; ++block) {
                     evaluate(arguments, broadcast_.locate(block), workspace, out);
                   }
                 });
    return "kernelserve:elementwise";
  }

  Index held_bytes() const override { return broadcast_.held_bytes(); }

 private:
  struct Workspace {
    float* rooms;       // one for each level of the stack, then one for each spread input
    Shape spread_from;  // the offset that each input was last spread from

    float* room(int index) const { return rooms + index * kRoom; }
  };

  Floats load(const Arguments& arguments, int input, const Broadcast::Position& position,
              Workspace& workspace, float* room) const {
    const Index offset = broadcast_.offset_of(input, position);
    const Source source = arguments[input].source(dtypes_[input]) + offset;
    switch (broadcast_.case_of(input)) {
      case Broadcast::Case::same:
        return {as_floats(source, position.count, room), false};
      case Broadcast::Case::single:
        return {as_floats(source, 1, room), true};
      default:
        float* spread = workspace.room(spread_room_[input]);
        if (workspace.spread_from[input] != offset) {
          broadcast_.spread(input, position, source, room, spread);
          workspace.spread_from[input] = offset;
        }
        return {spread, false};
    }
  }

  void evaluate(const Arguments& arguments, const Broadcast::Position& position,
                Workspace& workspace, Target out) const {
    const Loops& vector = loops();
    const Target target = out + position.offset;
    float* const last_room = floats_for(target, workspace.room(0));
    Floats stack[kDeepestStack];
    int top = -1;
    for (const auto& term : formula_) {
      if (const int* input = std::get_if<int>(&term)) {
        ++top;
        stack[top] = load(arguments, *input, position, workspace, workspace.room(top));
        continue;
      }
      const Function function = std::get<Function>(term);
      const Floats b = stack[top];
      if (is_binary(function)) --top;
      const Floats a = stack[top];
      const bool repeated = a.repeated && b.repeated;
      const Index count = repeated ? 1 : position.count;
      float* result = &term == &formula_.back() ? last_room : workspace.room(top);
      if (is_binary(function)) {
        vector.binary(function, a, b, result, count);
      } else {
        vector.unary(function, a.data, result, count);
      }
      stack[top] = {result, repeated};
    }
    if (stack[0].repeated) {
      std::fill_n(last_room, position.count, float{*stack[0].data});
      stack[0].data = last_room;
    }
    store_floats(stack[0].data, target, position.count);
  }

  Formula formula_;
  std::vector<DType> dtypes_;
  Broadcast broadcast_;
  Index count_;
  DType out_;
  Index cost_ = 0;
  int rooms_ = 0;
  std::vector<int> spread_room_;
};

}  // namespace

KernelPtr make_map(const Formula& formula, const std::vector<DType>& dtypes,
                   const std::vector<Shape>& shapes, const Shape& shape, DType out) {
  return std::make_shared<Map>(formula, dtypes, shapes, shape, out);
}

}  // namespace kernelserve
