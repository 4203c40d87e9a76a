#include "core/onednn.h"

#include <dnnl_debug.h>
#include <omp.h>

#include <cstdlib>
#include <thread>

#include "core/lanes.h"

namespace kernelserve {
namespace {

// Plans keep their own primitives alive, so oneDNN's cache only has to bridge short gaps.
constexpr int kPrimitiveCacheEntries = 64;

bool isa_includes(dnnl::cpu_isa wanted) {
  const auto bits = static_cast<unsigned>(wanted);
  return kIsX86 && (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// oneDNN's matmul says "gemm:jit" even where the gemm behind it is the reference one.
std::string impl_name(const dnnl::primitive_desc_base& descriptor) {
  const std::string name = descriptor.impl_info_str();
  return !kIsX86 && name.rfind("gemm:jit", 0) == 0 ? kGemmName : name;
}

}  // namespace

void pin_fpmath_mode() { dnnl::set_default_fpmath_mode(dnnl::fpmath_mode::strict); }

const dnnl::engine& cpu_engine() {
  static const auto* engine = [] {
    dnnl::set_primitive_cache_capacity(kPrimitiveCacheEntries);
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return *engine;
}

dnnl::memory::data_type onednn_type(DType dtype) {
  using Type = dnnl::memory::data_type;
  switch (dtype) {
    case DType::float32:
      return Type::f32;
    case DType::bfloat16:
      return Type::bf16;
    case DType::int8:
      return Type::s8;
    case DType::uint8:
      return Type::u8;
    case DType::int32:
      return Type::s32;
    default:
      throw std::logic_error("this dtype is widened before it reaches oneDNN");
  }
}

dnnl::memory::desc dense_matrix(Index rows, Index columns, DType dtype) {
  return {{rows, columns}, onednn_type(dtype), dnnl::memory::format_tag::ab};
}

dnnl::primitive_attr own_scratchpad() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

bool is_optimized(const dnnl::primitive_desc_base& descriptor) {
  return descriptor && impl_name(descriptor).find("ref") == std::string::npos;
}

// On older AVX-512 CPUs oneDNN emulates the instructions. That is slower than float32, and turns
// infinity into NaN.
bool has_native_bfloat16() { return isa_includes(dnnl::cpu_isa::avx512_core_bf16); }

bool has_amx() { return isa_includes(dnnl::cpu_isa::avx512_core_amx); }

// AVX2-VNNI does not count: some of oneDNN's GEMMs ignore it, and saturate.
bool has_vnni() { return isa_includes(dnnl::cpu_isa::avx512_core_vnni); }

bool only_onednn() {
  static const bool only = [] {
    const char* variable = std::getenv("KERNELSERVE_BACKEND");
    const std::string name = variable && *variable ? variable : "auto";
    if (name == "auto" || name == "onednn") return name == "onednn";
    throw std::invalid_argument("KERNELSERVE_BACKEND must be auto or onednn, not " + name);
  }();
  return only;
}

std::string onednn_version() {
  const dnnl::version_t* version = dnnl::version();
  return std::to_string(version->major) + "." + std::to_string(version->minor) + "." +
         std::to_string(version->patch);
}

std::string onednn_isa() {
#ifdef __aarch64__
  // On Arm, oneDNN answers with the numbers of x86 instruction sets, and would print their names.
  switch (static_cast<unsigned>(dnnl_get_effective_cpu_isa())) {
    case 0x3:
      return "sve_128";
    case 0x7:
      return "sve_256";
    case 0x1f:  // in early releases
    case 0x27:
      return "sve_512";
    default:
      return "asimd";
  }
#else
  const std::string name = dnnl_cpu_isa2str(dnnl_get_effective_cpu_isa()), prefix = "cpu_isa_";
  return name.rfind(prefix, 0) == 0 ? name.substr(prefix.size()) : name;
#endif
}

SingleThreaded::SingleThreaded() : previous_(omp_get_max_threads()) { omp_set_num_threads(1); }

SingleThreaded::~SingleThreaded() { omp_set_num_threads(previous_); }

Primitive::Primitive(const dnnl::primitive_desc_base& descriptor, std::vector<int> arguments)
    : primitive_(descriptor.get()),
      name_(impl_name(descriptor)),
      scratchpad_bytes_(static_cast<Index>(descriptor.scratchpad_desc().get_size())),
      bindings_(total_threads() + 1) {
  arguments.push_back(DNNL_ARG_SCRATCHPAD);
  for (Binding& binding : bindings_) {
    binding.stream = dnnl::stream(cpu_engine());
    for (const int argument : arguments) {
      const auto layout = descriptor.query_md(dnnl::query::exec_arg_md, argument);
      binding.memories.emplace_back(layout, cpu_engine(), nullptr);
      binding.arguments.push_back({argument, binding.memories.back().get()});
    }
  }
}

// A worker finds its own free, unless several threads are running plans without a thread pool.
Primitive::Binding& Primitive::take_binding(int worker) const {
  for (std::size_t seat = seat_of(worker);; seat = (seat + 1) % bindings_.size()) {
    if (!bindings_[seat].is_taken.exchange(true, std::memory_order_acquire)) return bindings_[seat];
    std::this_thread::yield();
  }
}

void Primitive::run(int worker, std::initializer_list<const void*> addresses,
                    void* scratchpad) const {
  const auto give_back = [](Binding* taken) {
    taken->is_taken.store(false, std::memory_order_release);
  };
  const std::unique_ptr<Binding, decltype(give_back)> taken(&take_binding(worker), give_back);
  const Binding& binding = *taken;
  auto memory = binding.memories.begin();
  for (const void* address : addresses) (memory++)->set_data_handle(const_cast<void*>(address));
  if (scratchpad_bytes_ > 0) memory->set_data_handle(scratchpad);
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(primitive_.get(), binding.stream.get(),
                             static_cast<int>(binding.arguments.size()), binding.arguments.data()),
      "oneDNN could not run a primitive");
}

}  // namespace kernelserve
