// A `cuda` device type for a CPU-only build of torch.
//
// Tensors, autograd, autocast and the dispatcher are torch's own, so they take their GPU branches. This folder supplies
// what libtorch_cuda would: memory, a device guard, generators, and kernels, which are the CPU's on the same bytes.
// It is one translation unit, since torch's headers take most of the time to compile.

#include "copies.h"
#include "guard.h"

namespace {

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override {
    TORCH_CHECK(count_devices(), "No CUDA GPUs are available");
    cards_at_start = visible_cards();
    capacity = setting("SIMULATED_GPU_MEMORY");
    pthread_atfork(nullptr, nullptr, [] { is_bad_fork = true; });
  }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return count_devices() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return cards_at_start.has_value(); }
  std::string showConfig() const override { return "  - A simulated GPU\n"; }

  int getNumGPUs() const override { return count_devices(); }
  DeviceIndex deviceCount() const override { return count_devices(); }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(DeviceIndex index) const override { current_index = checked(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return std::exchange(current_index, checked(index)); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return exchangeDevice(index); }
  void deviceSynchronize(DeviceIndex index) const override { synchronise_device(index); }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }

  c10::Allocator* getCUDADeviceAllocator() const override { return &DeviceMemory::get(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedMemory::get(); }
  bool isPinnedPtr(const void* address) const override { return PinnedMemory::get().block_at(address) != nullptr; }
};

}  // namespace

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Hooks)
}
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("start", [] { at::globalContext().lazyInitDevice(kCUDA); });
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
  library.def("begin_message", &begin_message);
  library.def("on_host", [](const Tensor& tensor) {
    tensor.storage().mutable_data();
    return HostViews().on_host(tensor);
  });
}

extern "C" {

// Called once torch is imported. A fallback alone would not do, since torch prefers its generic kernels to one.
void register_kernels() {
  c10::SetAllocator(kCUDA, &DeviceMemory::get());
  auto& all = *new torch::Library(torch::Library::IMPL, "_", DispatchKey::CUDA, __FILE__, __LINE__);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  all.fallback(kernel());
  aten.impl("empty.memory_format", &empty);
  aten.impl("empty_strided", &empty_strided);
  aten.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&run_copy>());
  aten.impl("record_stream", [](Tensor& tensor, Stream on) { record_stream(tensor.storage().data(), key_of(on)); });
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || kWholeOnHost.contains(name_of(*op)) ||
        name_of(*op).starts_with("_foreach_"))
      aten.impl(c10::toString(name).c_str(), kernel());
  }
}

void end_message(int ticket) { finish_message(ticket); }
int64_t pinned_bytes() { return PinnedMemory::get().current; }
int64_t peak_pinned_bytes() { return PinnedMemory::get().peak; }
void reset_peak_pinned_bytes() { PinnedMemory::get().peak = pinned_bytes(); }

int device_count() { return count_devices(); }
int card_of(int index) { return visible_cards().at(index); }
int in_bad_fork() { return is_bad_fork; }
int get_sync_debug_mode() { return sync_debug_mode; }
void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

const char* counters_as_lines() {
  thread_local std::string lines;
  Lock lock(counters_mutex);
  lines.clear();
  for (const auto& [name, value] : counters) lines += name + "=" + std::to_string(value) + "\n";
  return lines.c_str();
}
}
