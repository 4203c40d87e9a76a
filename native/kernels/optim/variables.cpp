#include "kernels/optim/variables.h"

#include <cmath>
#include <optional>
#include <sstream>

#include "kernels/function_kernel.h"
#include "kernels/optim/row_groups.h"
#include "microkernels/adam_step.h"

namespace kernelserve {
namespace {

float checked_rate(float rate) {
  if (rate >= 0 && std::isfinite(rate)) return rate;
  std::ostringstream message;
  message << "learning_rate must be finite and not negative, but is " << rate;
  throw InvalidValue(message.str());
}

// Clears the moments all at once: left to the first touch of each page, sparse steps would be slow
// for a long while.
void clear(const AdamState& state) {
  parallel_spans(2 * state.count(),
                 [&](Index at, Index size) { std::fill_n(state.first() + at, size, 0.0f); });
}

struct Adam {
  enum Input { kRate, kParam, kGrad, kRows };

  AdamOptions options;
  DType param_dtype, grad_dtype;
  Index height, width;

  void operator()(Arguments& arguments) const {
    const float rate = checked_rate(*arguments[kRate].as<float>());
    const Resident* variable = variable_in(arguments[kParam]);
    if (!variable->adam) throw std::logic_error("a variable has no moments");
    if (variable->adam->steps == 0) clear(*variable->adam);
    const Buffer grad = unaffected_by_commits(arguments[kGrad]);
    std::optional<RowGroups> groups;
    if (arguments.has(kRows)) {
      const Buffer& rows = arguments[kRows];
      groups.emplace(width).add(rows.as<Index>(), rows.count<Index>(), grad.source(grad_dtype));
      groups->sort(height);
    }
    arguments.commit = [=, groups = std::move(groups)] {
      update(*variable->adam, rate, grad.source(grad_dtype), groups,
             {param_dtype, variable->data()});
      variable->drop_packs();
    };
  }

  void update(AdamState& state, float rate, Source grad, const std::optional<RowGroups>& groups,
              Target param) const {
    const AdamStep step = step_for(rate, ++state.steps);
    const auto apply = [&](Source from, Index at, Index size) {
      microkernels().adam(step, from, state.first() + at, state.second() + at, param + at, size);
    };
    if (!groups) {
      parallel_spans(state.count(), [&](Index at, Index size) { apply(grad + at, at, size); });
      return;
    }
    groups->for_each_sum(
        [&](Index group) {
          const Index at = groups->row(group) * width;
          prefetch(param + at, width);
          prefetch(floats(state.first() + at), width);
          prefetch(floats(state.second() + at), width);
        },
        [&](Index group, Index column, Source sum, Index size) {
          apply(sum, groups->row(group) * width + column, size);
        });
  }

  AdamStep step_for(double rate, Int64 number) const {
    const auto [beta1, beta2, epsilon, weight_decay] = options;
    AdamStep step;
    step.first_weight = 1 - beta1;
    step.second_weight = 1 - beta2;
    step.beta1 = beta1;
    step.beta2 = beta2;
    step.size = rate / (1 - std::pow(beta1, number));
    step.root_scale = 1 / std::sqrt(1 - std::pow(beta2, number));
    step.epsilon = epsilon;
    step.decay = rate * weight_decay;
    return step;
  }
};

}  // namespace

KernelPtr make_adam(const AdamOptions& options, DType param, DType grad, Index height,
                    Index width) {
  return function_kernel("kernelserve:adam", Adam{options, param, grad, height, width});
}

KernelPtr make_assign(DType dtype) {
  enum Input { kVariable, kValue };
  return function_kernel("kernelserve:assign", [=](Arguments& arguments) {
    const Resident* variable = variable_in(arguments[kVariable]);
    arguments.commit = [=, value = unaffected_by_commits(arguments[kValue])] {
      const Target target{dtype, variable->data()};
      parallel_spans(variable->bytes() / item_size(dtype), [&](Index at, Index size) {
        microkernels().convert(value.source(dtype) + at, target + at, size);
      });
      variable->drop_packs();
    };
  });
}

}  // namespace kernelserve
