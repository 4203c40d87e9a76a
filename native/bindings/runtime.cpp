// Memory, resident tensors and plans, as Python sees them.
#include <deque>
#include <numeric>

#include "bindings/bindings.h"
#include "core/batch.h"
#include "core/lanes.h"
#include "core/onednn.h"
#include "core/threads.h"
#include "microkernels/microkernels.h"

namespace kernelserve {
namespace {

// Holds a Python object's bytes still. It must be dropped with the GIL held.
class Borrowed {
 public:
  explicit Borrowed(py::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE) != 0) throw py::error_already_set();
  }
  ~Borrowed() { PyBuffer_Release(&view_); }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  const char* data() const { return static_cast<const char*>(view_.buf); }
  Index bytes() const { return view_.len; }

 private:
  Py_buffer view_;
};

// A plan's inputs: resident tensors, buffers, or None for what a warm-up does not have.
struct Inputs {
  Inputs(const Executable& plan, const py::list& objects) {
    static const py::handle resident_type = py::type::handle_of<Resident>();
    for (const py::handle object : objects) {
      if (py::type::handle_of(object).is(resident_type)) {
        const auto& resident = object.cast<const Resident&>();
        buffers.push_back({resident.data(), resident.bytes(), nullptr, &resident});
      } else if (object.is_none()) {
        buffers.emplace_back();
      } else {
        const Borrowed& view = views.emplace_back(object);
        buffers.push_back(plan.adopt(buffers.size(), view.data(), view.bytes()));
      }
    }
  }

  std::deque<Borrowed> views;
  std::vector<Buffer> buffers;
};

py::object view_of(const std::shared_ptr<Block>& block) { return py::memoryview(py::cast(block)); }

template <class Owner>
py::buffer_info bytes_of(const Owner& owner, bool readonly) {
  return py::buffer_info(reinterpret_cast<std::uint8_t*>(owner.data()), owner.bytes(), readonly);
}

py::tuple fields_of(const Outcome& outcome) {
  // The names go as one text, which is the same from run to run, and the times as one array.
  py::list outputs;
  std::string impls;
  std::vector<double> microseconds;
  for (const auto& block : outcome.outputs) outputs.append(view_of(block));
  for (const StepReport& step : outcome.steps) {
    const char* impl = step.impls.empty() ? step.impl : step.impls.c_str();
    impls.append(impl ? impl : "kernelserve:no_work") += '\n';
    microseconds.push_back(step.microseconds);
  }
  const py::bytes times(reinterpret_cast<const char*>(microseconds.data()),
                        microseconds.size() * sizeof(double));
  return py::make_tuple(outputs, impls, times, outcome.packing_microseconds,
                        std::accumulate(microseconds.begin(), microseconds.end(), 0.0),
                        outcome.batch_size);
}

py::tuple run_plan(const Executable& plan, const py::list& objects,
                   const Cancellation* cancellation) {
  Inputs inputs(plan, objects);
  Outcome outcome;
  {
    const py::gil_scoped_release released;
    outcome = run_alone(plan, std::move(inputs.buffers), cancellation);
  }
  return fields_of(outcome);
}

// What Python would have caught.
py::object translated(const std::exception_ptr& failure) {
  try {
    return py::cpp_function([&] { std::rethrow_exception(failure); })();
  } catch (const py::error_already_set& error) {
    return error.value();
  }
}

using CallFields = std::tuple<const Executable*, py::list, const Cancellation*>;

py::tuple run_plans(const std::vector<CallFields>& fields) {
  std::deque<Inputs> inputs;
  std::vector<BatchedCall> calls;
  for (const auto& [plan, objects, cancellation] : fields) {
    calls.push_back(
        {plan, std::move(inputs.emplace_back(*plan, objects).buffers), cancellation, {}, {}});
  }
  BatchReport report;
  {
    const py::gil_scoped_release released;
    report = run_batch(calls);
  }
  py::list outcomes;
  for (const BatchedCall& call : calls) {
    outcomes.append(call.failure ? translated(call.failure) : fields_of(call.outcome));
  }
  return py::make_tuple(outcomes, report.microseconds, report.batching_failure);
}

std::shared_ptr<const void> without_gil(const MakeShared& make) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  return make();
}

void bind_lanes(py::module_& module) {
  py::class_<Leader>(module, "Leader")
      .def(py::init([](int lane, const py::function& on_pause) {
        return std::make_unique<Leader>(lane, [on_pause] {
          const py::gil_scoped_acquire acquired;
          on_pause();
        });
      }))
      .def("attach", &Leader::attach)
      .def("request_pause", &Leader::request_pause);
  module.def("lane_count", lane_count);
  module.def("thread_count", thread_count);
}

void bind_plan(py::module_& module) {
  static const py::handle step_failed = py::exception<StepFailed>(module, "StepFailed").release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const StepFailed& error) {
      PyErr_SetObject(step_failed.ptr(), py::make_tuple(error.step, error.what()).ptr());
    }
  });

  py::register_local_exception<Cancelled>(module, "Cancelled");
  py::class_<Cancellation>(module, "Cancellation")
      .def(py::init())
      .def("request", &Cancellation::request)
      .def("is_requested", &Cancellation::is_requested);

  using LaunchFields = std::tuple<int, std::vector<int>, std::vector<int>, int>;
  using FoldFields = std::tuple<int, std::vector<int>, std::string>;
  py::class_<Dataflow, std::shared_ptr<Dataflow>>(module, "Dataflow")
      .def(py::init([](std::vector<Index> alignments,
                       const std::vector<LaunchFields>& launch_fields, std::vector<int> outputs,
                       int steps, const std::vector<FoldFields>& fold_fields) {
        std::vector<Launch> launches;
        for (const auto& [kernel, reads, writes, step] : launch_fields) {
          launches.push_back({kernel, reads, writes, step});
        }
        std::vector<Fold> folds;
        for (const auto& [slot, sources, how] : fold_fields) folds.push_back({slot, sources, how});
        return std::make_shared<Dataflow>(std::move(alignments), std::move(launches),
                                          std::move(outputs), steps, std::move(folds));
      }))
      .def_property_readonly("input_count",
                             [](const Dataflow& flow) { return flow.alignments.size(); });
  py::class_<Executable>(module, "Executable")
      .def(py::init<std::shared_ptr<Dataflow>, std::vector<KernelPtr>, const std::vector<Index>&,
                    std::vector<double>, const std::vector<Index>&>())
      .def_property_readonly("peak_memory", &Executable::peak_memory)
      .def_property_readonly("held_bytes", &Executable::held_bytes)
      .def("folded_work",
           [](const Executable& plan, const py::list& objects) {
             Inputs inputs(plan, objects);
             return plan.folded_work(std::move(inputs.buffers));
           })
      .def("run", run_plan)
      .def("prepare",
           [](const Executable& plan, const py::list& objects, const Cancellation* cancellation) {
             Inputs inputs(plan, objects);
             const py::gil_scoped_release released;
             prepare(plan, std::move(inputs.buffers), cancellation);
           });
  module.def("run_together", run_plans);
}

}  // namespace

void bind_runtime(py::module_& module) {
  py::class_<Block, std::shared_ptr<Block>>(module, "Block", py::buffer_protocol())
      .def_buffer([](const Block& block) { return bytes_of(block, false); });
  module.def("allocate", [](Index bytes) {
    return view_of(std::make_shared<Block>(bytes, Block::Lifetime::lasting));
  });

  py::class_<Holdings, std::shared_ptr<Holdings>>(module, "Holdings")
      .def(py::init())
      .def_property_readonly("tensor_bytes", [](Holdings& of) { return of.tensor_bytes.load(); })
      .def_property_readonly("pack_bytes", [](Holdings& of) { return of.pack_bytes.load(); })
      .def("limit_packs", [](Holdings& of, Index bytes) { of.pack_limit = bytes; });

  py::class_<Resident>(module, "Resident", py::buffer_protocol())
      .def(py::init([](const py::object& data, bool is_variable) {
        const Borrowed view(data);
        const py::gil_scoped_release released;
        return std::make_unique<Resident>(view.data(), view.bytes(), is_variable);
      }))
      .def_static("adopt",
                  [](const py::memoryview& view) {
                    const auto block = view.attr("obj").cast<std::shared_ptr<Block>>();
                    return std::make_unique<Resident>(block, false);
                  })
      .def_property_readonly("nbytes", &Resident::bytes)
      .def("pin", &Resident::pin)
      .def("release", &Resident::release)
      .def_property_readonly("is_released", &Resident::is_released)
      .def_buffer([](const Resident& resident) {
        resident.throw_if_released();
        return bytes_of(resident, true);
      });

  wrap_making(without_gil);
  bind_plan(module);
  bind_lanes(module);

  module.def(
      "configure",
      [](int threads, Index pool_bytes, int lanes) {
        only_onednn();  // refuses a wrong setting now, and not at the first call
        set_lanes(threads, lanes);
        set_pool_limit(pool_bytes);
        keep_freed_memory();
      },
      py::arg(), py::arg(), py::arg("lanes") = 1);
  module.def("set_pack_limit", set_pack_limit);
  module.def("release_freed_memory", release_freed_memory);
  module.def("pack_stats", [] {
    const PackStats stats = pack_stats();
    return py::make_tuple(stats.count, stats.bytes, stats.packings);
  });
  module.def("info", [] {
    using namespace py::literals;
    return py::dict("onednn"_a = onednn_version(), "isa"_a = onednn_isa(),
                    "loops"_a = microkernels().name, "threads"_a = total_threads(),
                    "lanes"_a = lane_count(), "vnni"_a = has_vnni(),
                    "native_bfloat16"_a = has_native_bfloat16(), "reference_kernels"_a = !kIsX86);
  });
}

}  // namespace kernelserve

PYBIND11_MODULE(_native, module) {
  kernelserve::pin_fpmath_mode();
  kernelserve::bind_kernels(module);
  kernelserve::bind_layers(module);
  kernelserve::bind_variables(module);
  kernelserve::bind_recurrent(module);
  kernelserve::bind_indexing(module);
  kernelserve::bind_windows(module);
  kernelserve::bind_runtime(module);
}
