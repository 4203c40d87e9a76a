// Chooses the next token: by temperature, then top-k, then top-p, in transformers' order.
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/function_kernel.h"
#include "kernels/indexing/indexing.h"

namespace kernelserve {
namespace {

struct Candidate {
  float weight;
  Index id;

  // The likelier comes first.
  bool operator<(const Candidate& other) const {
    return weight > other.weight || (weight == other.weight && id < other.id);
  }
};

// The fewest likely tokens, of at most `most`, that have `share` of those ones' weight.
std::vector<Candidate> nucleus(const float* weights, Index count, Index most, double share) {
  // Sorting a vocabulary takes milliseconds, so only those above a falling floor are looked at.
  const double all = std::accumulate(weights, weights + count, 0.0);
  std::vector<Candidate> found;
  for (float floor = 0x1p-6f;; floor *= floor > 0x1p-40f ? 0x1p-4f : 0) {
    found.clear();
    double held = 0;
    for (Index id = 0; id < count; ++id) {
      if (weights[id] > floor) found.push_back({weights[id], id}), held += weights[id];
    }
    const bool is_enough =
        most < count ? static_cast<Index>(found.size()) >= most : held >= share * all;
    if (is_enough || floor == 0) break;
  }
  const auto kept = found.begin() + std::min<Index>(most, found.size());
  std::nth_element(found.begin(), kept, found.end());
  found.erase(kept, found.end());
  std::sort(found.begin(), found.end());
  const auto add = [](double sum, const Candidate& each) { return sum + each.weight; };
  double left =
      share * (most < count ? std::accumulate(found.begin(), found.end(), 0.0, add) : all);
  auto last = found.begin();
  while ((left -= last->weight) > 0 && last + 1 != found.end()) ++last;
  found.erase(last + 1, found.end());
  return found;
}

// Tokens take their shares of [0, 1) in the order of their ids, so that a rounding error in the
// logits seldom changes which is drawn.
Index draw(const float* weights, Index count, double number) {
  double left = number * std::accumulate(weights, weights + count, 0.0);
  Index chosen = 0;
  for (Index id = 0; id < count && left >= 0; ++id) {
    if (weights[id] > 0) chosen = id, left -= weights[id];
  }
  return chosen;
}

Index sample(float* logits, Index count, const double* settings) {
  const double temperature = settings[0], top_k = settings[1], top_p = settings[2];
  float top;
  microkernels().reals.reduction(Function::maximum)(logits, 1, count, 1, &top);
  if (!std::isfinite(top))
    throw InvalidValue("the model's logits are not finite, so no token can be chosen");
  if (temperature == 0) return std::find(logits, logits + count, top) - logits;

  const auto sharpness = static_cast<float>(std::min(1 / temperature, 1e30));
  for (Index id = 0; id < count; ++id) logits[id] = (logits[id] - top) * sharpness;
  microkernels().unary(Function::exp, logits, logits, count);
  const Index most = top_k > 0 && top_k < count ? static_cast<Index>(top_k) : count;
  if (most < count || top_p < 1) {
    const std::vector<Candidate> kept = nucleus(logits, count, most, top_p);
    std::fill_n(logits, count, 0.0f);
    for (const auto& [weight, id] : kept) logits[id] = weight;
  }
  return draw(logits, count, settings[3]);
}

}  // namespace

KernelPtr make_sample(Index count) {
  return function_kernel("kernelserve:sample", [=](Arguments& arguments) {
    const Block copy(count * sizeof(float));
    float* logits = copy.data<float>();
    const float* given = arguments[0].as<float>();
    const Index* listed = arguments[2].as<Index>();
    const bool are_allowed = arguments[1].as<double>()[4] != 0;
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    are_allowed ? std::fill_n(logits, count, kNever) : std::copy_n(given, count, logits);
    for (const Index* id = listed; id < listed + arguments[2].count<Index>(); ++id) {
      if (0 <= *id && *id < count) logits[*id] = are_allowed ? given[*id] : kNever;
    }
    const Index id = sample(logits, count, arguments[1].as<double>());
    *static_cast<Index*>(arguments.allocate(0, DType::int64, 1).data) = id;
  });
}

}  // namespace kernelserve
