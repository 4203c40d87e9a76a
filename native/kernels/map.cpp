// Elementwise formulas over any broadcast, evaluated a block at a time in float32.
//
// oneDNN's binary primitive is not used: it falls to a reference kernel for most broadcasts, and
// its maximum, minimum and exp lose NaN.
#include "core/threads.h"
#include "kernels/broadcast.h"

namespace kernelserve {
namespace {

constexpr int kDeepestStack = 16;
constexpr Index kScratch = Broadcast::kScratch;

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
      scratches_ = std::max(scratches_, depth);
      cost_ += function && !is_binary(*function) ? 4 * kCostPerElement : kCostPerElement / 2;
    }
    if (depth != 1 || scratches_ > kDeepestStack) throw std::logic_error("malformed formula");
    for (int input = 0; input < static_cast<int>(dtypes.size()); ++input) {
      spread_scratch_.push_back(broadcast_.case_of(input) == Broadcast::Case::spread ? scratches_++
                                                                                     : 0);
    }
    const auto is = [&](int input, Broadcast::Case kind) {
      return broadcast_.case_of(input) == kind;
    };
    is_plain_ = formula.size() == 3 && dtypes == std::vector(2, DType::float32) &&
                out == DType::float32 && !is(0, Broadcast::Case::spread) &&
                !is(1, Broadcast::Case::spread) &&
                (is(0, Broadcast::Case::same) || is(1, Broadcast::Case::same));
  }

  const char* run(Arguments& arguments) const override {
    const Target out = arguments.allocate(0, out_, count_);
    const Scratch scratches((scratches_ + 1) * kScratch * sizeof(float));
    parallel_for(broadcast_.block_count(), broadcast_.block_size() * cost_,
                 [&](Index begin, Index end, int worker) {
                   if (is_plain_) return evaluate_plain(arguments, begin, end, out);
                   Workspace workspace{scratches.of<float>(worker), Shape(dtypes_.size(), -1)};
                   for (Index block = begin; block < end; ++block) {
                     evaluate(arguments, broadcast_.locate(block), workspace, out);
                   }
                 });
    return "kernelserve:elementwise";
  }

  Index held_bytes() const override { return broadcast_.held_bytes(); }

 private:
  struct Workspace {
    float* scratches;   // one for each level of the stack, one for each spread input, a spare
    Shape spread_from;  // the offset that each input was last spread from

    float* scratch(int index) const { return scratches + index * kScratch; }
  };

  Floats load(const Arguments& arguments, int input, const Broadcast::Position& position,
              Workspace& workspace, float* scratch) const {
    const Index offset = broadcast_.offset_of(input, position);
    const Source source = arguments[input].source(dtypes_[input]) + offset;
    switch (broadcast_.case_of(input)) {
      case Broadcast::Case::same:
        return {as_floats(source, position.count, scratch), position.count};
      case Broadcast::Case::repeated:
        return {as_floats(source, broadcast_.period_of(input), scratch),
                broadcast_.period_of(input)};
      default:
        float* spread = workspace.scratch(spread_scratch_[input]);
        if (workspace.spread_from[input] != offset) {
          broadcast_.spread(input, position, source, scratch, spread);
          workspace.spread_from[input] = offset;
        }
        return {spread, position.count};
    }
  }

  // One function of two float32 inputs is so quick that the general bookkeeping would add a third.
  void evaluate_plain(const Arguments& arguments, Index block, Index end, Target out) const {
    const auto binary = loops().binary;
    const Function function = std::get<Function>(formula_.back());
    while (block < end) {
      const Broadcast::Position position = broadcast_.locate(block);
      const auto operand = [&](int input) -> Floats {
        const bool is_same = broadcast_.case_of(input) == Broadcast::Case::same;
        return {arguments[input].as<float>() + broadcast_.offset_of(input, position),
                is_same ? position.count : broadcast_.period_of(input)};
      };
      const Floats a = operand(0), b = operand(1);
      const Index a_step = broadcast_.step(0), b_step = broadcast_.step(1);
      const Index blocks = std::min(end - block, broadcast_.blocks_in_line(position));
      float* result = static_cast<float*>(out.data) + position.offset;
      for (Index n = 0; n < blocks; ++n) {
        binary(function, {a.data + n * a_step, a.period}, {b.data + n * b_step, b.period},
               result + n * position.count, position.count);
      }
      block += blocks;
    }
  }

  void evaluate(const Arguments& arguments, const Broadcast::Position& position,
                Workspace& workspace, Target out) const {
    const Loops& vector = loops();
    const Target target = out + position.offset;
    float* const last_scratch = floats_for(target, workspace.scratch(0));
    Floats stack[kDeepestStack];
    int top = -1;
    for (const auto& term : formula_) {
      if (const int* input = std::get_if<int>(&term)) {
        ++top;
        stack[top] = load(arguments, *input, position, workspace, workspace.scratch(top));
        continue;
      }
      const Function function = std::get<Function>(term);
      const Floats b = stack[top];
      if (is_binary(function)) --top;
      const Floats a = stack[top];
      const Index count = std::max(a.period, b.period);
      float* result = &term == &formula_.back() ? last_scratch : workspace.scratch(top);
      if (is_binary(function)) {
        vector.binary(function, out_of_the_way(a, result, count, workspace), b, result, count);
      } else {
        vector.unary(function, a.data, result, count);
      }
      stack[top] = {result, count};
    }
    repeat(stack[0], target, position.count, workspace.scratch(scratches_));
  }

  // A run that repeats must not be overwritten by the result while it is still being read.
  Floats out_of_the_way(Floats a, const float* result, Index count,
                        const Workspace& workspace) const {
    if (a.data != result || a.period == 1 || a.period == count) return a;
    std::copy_n(a.data, a.period, workspace.scratch(scratches_));
    return {workspace.scratch(scratches_), a.period};
  }

  static void repeat(Floats values, Target target, Index count, float* scratch) {
    if (values.period == 1 && count > 1) {
      float* filled = floats_for(target, scratch);
      std::fill_n(filled, count, float{*values.data});
      values = {filled, count};
    }
    for (Index at = 0; at < count; at += values.period) {
      store_floats(values.data, target + at, values.period);
    }
  }

  Formula formula_;
  std::vector<DType> dtypes_;
  Broadcast broadcast_;
  Index count_;
  DType out_;
  Index cost_ = 0;
  bool is_plain_;
  int scratches_ = 0;
  std::vector<int> spread_scratch_;
};

}  // namespace

KernelPtr make_map(const Formula& formula, const std::vector<DType>& dtypes,
                   const std::vector<Shape>& shapes, const Shape& shape, DType out) {
  return std::make_shared<Map>(formula, dtypes, shapes, shape, out);
}

}  // namespace kernelserve
