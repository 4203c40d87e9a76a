// Elementwise formulas over any broadcast, a block at a time in float32, float64 or int64.
//
// oneDNN's binary primitive is not used: it falls to a reference kernel for most broadcasts, and
// its maximum, minimum and exp lose NaN.
#include <utility>

#include "core/threads.h"
#include "kernels/elementwise/broadcast.h"
#include "kernels/elementwise/schedule.h"
#include "kernels/numbers.h"

namespace kernelserve {
namespace {

using namespace formula;

constexpr Index kScratch = Broadcast::kScratch;

bool is_slow(Function function) {
  return function == Function::fmod || function == Function::mod || function == Function::pow;
}

template <class T>
class Map final : public Kernel {
 public:
  Map(const Formula& formula, const std::vector<DType>& dtypes, const std::vector<Shape>& shapes,
      const Shape& shape, DType out)
      : instructions_(formula.instructions),
        dtypes_(dtypes),
        broadcast_(shapes, shape),
        count_(element_count(shape)),
        out_(out) {
    if constexpr (sizeof(T) == sizeof(Int64)) {
      for (const Int64 bits : formula.literals) literals_.push_back(__builtin_bit_cast(T, bits));
    }
    check();
    std::vector<bool> repeats;
    for (int input = 0; input < inputs(); ++input) {
      repeats.push_back(broadcast_.case_of(input) == Broadcast::Case::repeated);
    }
    Schedule schedule(formula, repeats);
    tasks_ = std::move(schedule.tasks);
    scratches_ = schedule.scratches;
    cost_ = (inputs() + literals_.size()) * kCostPerElement / 2;
    for (const auto& [function, operands] : instructions_) {
      const bool is_quick = !kIsExact<T> && operands.size() > 1;
      const bool is_library_call =
          kDType<T> == DType::float64 && !signature_of(function).takes_integers;
      cost_ += is_slow(function) || is_library_call ? 32 * kCostPerElement
               : is_quick                           ? kCostPerElement / 2
                                                    : 4 * kCostPerElement;
    }
    bool any_spread = false, any_same = false;
    for (int input = 0; input < inputs(); ++input) {
      const bool is_spread = broadcast_.case_of(input) == Broadcast::Case::spread;
      spread_scratch_.push_back(is_spread ? scratches_++ : kNone);
      any_spread |= is_spread;
      any_same |= broadcast_.case_of(input) == Broadcast::Case::same;
    }
    is_plain_ = instructions_.size() == 1 && instructions_[0].second == std::vector{0, 1} &&
                dtypes == std::vector(2, kDType<T>) && out == kDType<T> && any_same && !any_spread;
  }

  const char* run(Arguments& arguments) const override {
    const Target out = arguments.allocate(0, out_, count_);
    const Scratch scratches((scratches_ + 1) * kScratch * sizeof(T));
    parallel_for(broadcast_.block_count(), broadcast_.block_size() * cost_,
                 [&](Index begin, Index end, int worker) {
                   if (is_plain_) return evaluate_plain(arguments, begin, end, out);
                   Workspace workspace = start(scratches.of<T>(worker));
                   for (Index block = begin; block < end; ++block) {
                     evaluate(arguments, broadcast_.locate(block), workspace, out);
                   }
                 });
    return "kernelserve:elementwise";
  }

  // Like other kernels' small buffers, the scratches of an ordinary formula go uncounted.
  Index scratch_bytes() const override {
    return std::max(scratches_ - 16, 0) * kScratch * sizeof(T) * thread_count();
  }
  Index held_bytes() const override { return broadcast_.held_bytes() + 80 * tasks_.size(); }

 private:
  struct Workspace {
    T* scratches;  // the schedule's, one for each spread input, and a spare
    std::vector<Run<T>> values;
    Shape spread_from;  // the offset that each input was last spread from

    T* scratch(int index) const { return scratches + index * kScratch; }
  };

  int inputs() const { return static_cast<int>(dtypes_.size()); }
  int first_result() const { return inputs() + static_cast<int>(literals_.size()); }

  void check() const {
    if (instructions_.empty() && first_result() != 1) throw std::logic_error("malformed formula");
    if (kIsExact<T> &&
        std::any_of(dtypes_.begin(), dtypes_.end(), [](DType each) { return is_float(each); })) {
      throw std::invalid_argument("an exact formula takes only integers and bools");
    }
    for (const auto& [function, operands] : instructions_) {
      const Signature signature = signature_of(function);
      if (static_cast<int>(operands.size()) != signature.operands ||
          !(kIsExact<T> ? signature.takes_integers : signature.takes_reals)) {
        throw std::invalid_argument(std::string("there is no ") + signature.name + " of " +
                                    std::to_string(operands.size()) +
                                    (kIsExact<T> ? " integers" : " floats"));
      }
    }
  }

  Workspace start(T* scratches) const {
    Workspace workspace{scratches, std::vector<Run<T>>(first_result() + instructions_.size()),
                        Shape(inputs(), kNone)};
    Run<T>* value = workspace.values.data() + inputs();
    for (const T& literal : literals_) *value++ = {&literal, 1};
    return workspace;
  }

  Run<T> load(const Arguments& arguments, int input, const Broadcast::Position& position,
              Workspace& workspace, T* scratch) const {
    const Index offset = broadcast_.offset_of(input, position);
    const Source source = arguments[input].source(dtypes_[input]) + offset;
    if (spread_scratch_[input] == kNone) {
      const Index period = period_of(input, position);
      return {read_as(source, period, scratch), period};
    }
    T* spread = workspace.scratch(spread_scratch_[input]);
    if (std::exchange(workspace.spread_from[input], offset) != offset) {
      broadcast_.spread(input, position, source, scratch, spread);
    }
    return {spread, position.count};
  }

  Index period_of(int input, const Broadcast::Position& position) const {
    const bool is_same = broadcast_.case_of(input) == Broadcast::Case::same;
    return is_same ? position.count : broadcast_.period_of(input);
  }

  // One function of two inputs that need no converting is so quick that the general bookkeeping
  // would add a third.
  void evaluate_plain(const Arguments& arguments, Index block, Index end, Target out) const {
    const auto apply = microkernels_for<T>().apply;
    const Function function = instructions_[0].first;
    while (block < end) {
      const Broadcast::Position position = broadcast_.locate(block);
      const auto operand = [&](int input) -> Run<T> {
        return {arguments[input].template as<T>() + broadcast_.offset_of(input, position),
                period_of(input, position)};
      };
      const Run<T> a = operand(0), b = operand(1);
      const Index a_step = broadcast_.step(0), b_step = broadcast_.step(1);
      const Index blocks = std::min(end - block, broadcast_.blocks_in_line(position));
      T* result = static_cast<T*>(out.data) + position.offset;
      for (Index n = 0; n < blocks; ++n) {
        const Run<T> operands[] = {{a.data + n * a_step, a.period},
                                   {b.data + n * b_step, b.period}};
        apply(function, operands, result + n * position.count, position.count);
      }
      block += blocks;
    }
  }

  void evaluate(const Arguments& arguments, const Broadcast::Position& position,
                Workspace& workspace, Target out) const {
    const auto apply = microkernels_for<T>().apply;
    const Target target = out + position.offset;
    for (const Task& task : tasks_) {
      T* scratch = workspace.scratch(task.scratch);
      if (task.value < inputs()) {
        workspace.values[task.value] = load(arguments, task.value, position, workspace, scratch);
        continue;
      }
      const auto& [function, sources] = instructions_[task.value - first_result()];
      Run<T> operands[kMostOperands];
      Index count = 1;
      for (std::size_t each = 0; each < sources.size(); ++each) {
        operands[each] = workspace.values[sources[each]];
        count = std::max(count, operands[each].period);
      }
      T* result = &task == &tasks_.back() ? place_for(target, scratch) : scratch;
      apply(function, operands, result, count);
      workspace.values[task.value] = {result, count};
    }
    repeat(workspace.values.back(), target, position.count, workspace.scratch(scratches_));
  }

  static void repeat(Run<T> values, Target target, Index count, T* scratch) {
    if (values.period == 1 && count > 1) {
      T* filled = place_for(target, scratch);
      std::fill_n(filled, count, T{*values.data});
      values = {filled, count};
    }
    for (Index at = 0; at < count; at += values.period) {
      store(values.data, target + at, values.period);
    }
  }

  std::vector<Instruction> instructions_;
  std::vector<T> literals_;
  std::vector<DType> dtypes_;
  Broadcast broadcast_;
  Index count_;
  DType out_;
  std::vector<Task> tasks_;
  Index cost_;
  bool is_plain_;
  int scratches_;
  std::vector<int> spread_scratch_;
};

}  // namespace

KernelPtr make_map(const Formula& formula, const std::vector<DType>& dtypes,
                   const std::vector<Shape>& shapes, const Shape& shape, DType out) {
  return with_number(formula.arithmetic, [&](auto zero) -> KernelPtr {
    return std::make_shared<Map<decltype(zero)>>(formula, dtypes, shapes, shape, out);
  });
}

}  // namespace kernelserve
