// AXPY and sums over sparse rows. Duplicates are added in float32, or in float64 for such a result,
// and each row is rounded once.
#include <unordered_map>

#include "core/threads.h"
#include "kernels/function_kernel.h"
#include "kernels/kernels.h"
#include "kernels/numbers.h"
#include "kernels/optim/row_groups.h"
#include "kernels/optim/variables.h"

namespace kernelserve {
namespace {

// Where each of x's rows first stands among y's. A negative sign is sgd's, which has other names.
std::vector<Index> find_rows(const Buffer& wanted, const Buffer& present, float sign) {
  const std::string x = sign < 0 ? "grad" : "x", y = sign < 0 ? "param" : "y";
  std::unordered_map<Index, Index> places(present.count<Index>());
  for (Index at = 0; at < present.count<Index>(); ++at) places.emplace(present.as<Index>()[at], at);
  std::vector<Index> found;
  for (Index at = 0; at < wanted.count<Index>(); ++at) {
    const Index row = wanted.as<Index>()[at];
    const auto place = places.find(row);
    if (place == places.end()) {
      throw InvalidValue(x + " has row " + std::to_string(row) + " (element " + std::to_string(at) +
                         "), which is not among the " + std::to_string(present.count<Index>()) +
                         " sparse rows of " + y);
    }
    found.push_back(place->second);
  }
  return found;
}

template <class T>
struct Axpy {
  enum Input { kAlpha, kX, kY, kXRows, kYRows };

  float sign;
  DType x_dtype, y_dtype;
  std::optional<DType> out_dtype;
  Index height, width;

  void operator()(Arguments& arguments) const {
    const T alpha = sign * (arguments.has(kAlpha) ? *arguments[kAlpha].template as<T>() : 1);
    const Buffer x = out_dtype ? arguments[kX] : unaffected_by_commits(arguments[kX]);
    const Source y = arguments[kY].source(y_dtype);
    const Index count = arguments[kY].bytes / item_size(y_dtype);
    auto groups = arguments.has(kXRows) ? std::optional(group(arguments, x)) : std::nullopt;

    if (out_dtype) {
      const Target out = arguments.allocate(0, *out_dtype, count);
      if (groups) {
        parallel_spans(count, [&](Index at, Index size) {
          microkernels_for<T>().convert(y + at, out + at, size);
        });
      }
      update(alpha, x, groups, y, out, count);
      return;
    }
    const Resident* variable = variable_in(arguments[kY]);
    arguments.commit = [=, groups = std::move(groups)] {
      update(alpha, x, groups, y, {y_dtype, variable->data()}, count);
      variable->drop_packs();
    };
  }

  RowGroups group(const Arguments& arguments, const Buffer& x) const {
    const Buffer& rows = arguments[kXRows];
    RowGroups groups(width);
    if (arguments.has(kYRows)) {
      groups.add(find_rows(rows, arguments[kYRows], sign).data(), rows.count<Index>(),
                 x.source(x_dtype));
      groups.sort(arguments[kYRows].template count<Index>());
    } else {
      groups.add(rows.as<Index>(), rows.count<Index>(), x.source(x_dtype));
      groups.sort(height);
    }
    return groups;
  }

  void update(T alpha, const Buffer& x, const std::optional<RowGroups>& groups, Source y,
              Target out, Index count) const {
    if (!groups) {
      parallel_spans(count, [&](Index at, Index size) {
        axpy(alpha, x.source(x_dtype) + at, y + at, out + at, size);
      });
      return;
    }
    groups->template for_each_sum<T>(
        [&](Index group) { prefetch(y + groups->row(group) * width, width); },
        [&](Index group, Index column, Source sum, Index size) {
          const Index at = groups->row(group) * width + column;
          axpy(alpha, sum, y + at, out + at, size);
        });
  }
};

}  // namespace

KernelPtr make_axpy(float sign, DType x, DType y, std::optional<DType> out, Index height,
                    Index width) {
  if (out.value_or(y) == DType::float64) {
    return function_kernel("kernelserve:axpy", Axpy<double>{sign, x, y, out, height, width});
  }
  return function_kernel("kernelserve:axpy", Axpy<float>{sign, x, y, out, height, width});
}

KernelPtr make_merge_rows(const std::vector<DType>& dtypes, DType out, Index height, Index width) {
  return function_kernel("kernelserve:merge_rows", [=](Arguments& arguments) {
    RowGroups groups(width);
    for (int input = 0; input < arguments.input_count(); input += 2) {
      groups.add(arguments[input].as<Index>(), arguments[input].count<Index>(),
                 arguments[input + 1].source(dtypes[input / 2]));
    }
    groups.sort(height);

    auto* rows = static_cast<Index*>(arguments.allocate(0, DType::int64, groups.count()).data);
    for (Index group = 0; group < groups.count(); ++group) rows[group] = groups.row(group);
    const Target values = arguments.allocate(1, out, groups.count() * width);
    const auto sum_in = [&](auto zero) {
      using T = decltype(zero);
      groups.for_each_sum<T>([](Index) {},
                             [&](Index group, Index column, Source sum, Index size) {
                               microkernels_for<T>().convert(sum, values + (group * width + column),
                                                             size);
                             });
    };
    out == DType::float64 ? sum_in(double{}) : sum_in(float{});
  });
}

KernelPtr make_exact_rows(int sign, DType out, Index height, Index width) {
  enum Input { kAlpha, kY, kYRows, kFirstRows };
  return function_kernel("kernelserve:exact_rows", [=](Arguments& arguments) {
    RowGroups groups(width);
    for (int input = kFirstRows; input < arguments.input_count(); input += 2) {
      const Buffer& rows = arguments[input];
      const auto places =
          arguments.has(kYRows) ? find_rows(rows, arguments[kYRows], sign) : std::vector<Index>();
      groups.add(arguments.has(kYRows) ? places.data() : rows.as<Index>(), rows.count<Index>(),
                 arguments[input + 1].source(DType::int64));
    }
    groups.sort(arguments.has(kYRows) ? arguments[kYRows].count<Index>() : height);

    const Int64* y = arguments.has(kY) ? arguments[kY].as<Int64>() : nullptr;
    const Index count = arguments.has(kY) ? arguments[kY].count<Int64>() : groups.count() * width;
    const Target values = arguments.allocate(0, out, count);
    if (y) store(y, values, count);
    auto* rows = static_cast<Index*>(arguments.allocate(1, DType::int64, groups.count()).data);
    const Int128 alpha = sign * Int128{arguments.has(kAlpha) ? *arguments[kAlpha].as<Int64>() : 1};
    parallel_rows(groups.count(), (width + 4) * 32 * kCostPerElement,
                  [&](Index begin, Index end, int) {
                    for (Index group = begin; group < end; ++group) {
                      if (rows) rows[group] = groups.row(group);
                      in_stages(width, kStage, [&](Index column, Index last) {
                        for (; column < last; ++column) {
                          const Index at = (y ? groups.row(group) : group) * width + column;
                          const Int64 value =
                              saturated(alpha * groups.exact_sum(group, column) + (y ? y[at] : 0));
                          store(&value, values + at, 1);
                        }
                      });
                    }
                  });
  });
}

}  // namespace kernelserve
