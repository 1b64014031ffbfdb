// Runs the CPU's kernels on device memory, with CUDA's checks.

#pragma once

#include "counters.h"
#include "generators.h"
#include "memory.h"

namespace {

const c10::DispatchKeySet kHostKeys(DispatchKey::CPU), kDeviceKeys(DispatchKey::CUDA);

const Names kLaunchNothing = {"_local_scalar_dense", "is_set_to", "resize_", "set_"};
const Names kTouchNoData = {"is_set_to", "resize_", "set_"};
const Names kIndexing = {"index", "_index_put_impl_"};
const Names kRefuseHostScalars = {"cat", "dot", "embedding", "equal", "gather", "index_select"};
// Their result, or its shape, has to reach the host.
const Names kSynchronise = {"_local_scalar_dense", "_unique", "_unique2", "bincount", "equal", "masked_select",
                            "nonzero", "unique_consecutive", "unique_dim", "unique_dim_consecutive"};
// Generic operators that would choose a kernel that only libtorch_cuda has.
const Names kWholeOnHost = {"_convolution", "convolution_backward"};

std::string_view name_of(const c10::OperatorHandle& op) {
  std::string_view name = op.schema().name();
  return name.substr(name.find("::") + 2);
}

template <typename Visit>
void each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
}

template <typename Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

bool is_written(const c10::Argument& argument) {
  const bool is_undeclared = argument.name().starts_with("running_");  // batch norm's statistics
  return is_undeclared || (argument.alias_info() && argument.alias_info()->isWrite());
}

Tensor tensor_over(Storage storage, c10::DispatchKeySet keys, const Tensor& like, std::optional<int64_t> offset = {}) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      offset.value_or(like.storage_offset()));
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The host's view of one kernel's arguments: CPU tensors over the same bytes, aliased as the originals are.
class HostViews {
 public:
  Storage on_host(const Storage& device) {
    auto [place, is_new] = host_storages_.try_emplace(device.unsafeGetStorageImpl());
    if (is_new) {
      DataPtr bytes = borrowed(host_address(device.data()), device);
      place->second = Storage({}, device.nbytes(), std::move(bytes), c10::GetCPUAllocator(), device.resizable());
      device_storages_[place->second.unsafeGetStorageImpl()] = device;
    }
    return place->second;
  }

  Tensor on_host(const Tensor& device) {
    if (!device.is_cuda()) return device;
    auto [place, is_new] = host_tensors_.try_emplace(device.unsafeGetTensorImpl());
    if (is_new) {
      place->second = tensor_over(on_host(device.storage()), kHostKeys, device);
      device_tensors_[place->second.unsafeGetTensorImpl()] = device;
    }
    return place->second;
  }

  Tensor on_device(const Tensor& host) {
    auto known = device_tensors_.find(host.unsafeGetTensorImpl());
    if (known != device_tensors_.end()) return known->second;
    TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == c10::kStrided, "The simulated GPU has only dense tensors.");
    return tensor_over(on_device(host.storage()), kDeviceKeys, host);
  }

  // A kernel may have resized what it wrote to, or pointed it at other memory.
  void write_back(const Tensor& device) {
    const Tensor host = on_host(device);
    const Storage storage = on_device(host.storage());
    auto* target = device.unsafeGetTensorImpl();
    if (!storage.is_alias_of(device.storage())) target->set_storage_keep_dtype(storage);
    if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
        host.storage_offset() != device.storage_offset())
      target->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }

 private:
  Storage on_device(const Storage& host) {
    auto [place, is_new] = device_storages_.try_emplace(host.unsafeGetStorageImpl());
    Storage& device = place->second;
    if (is_new) {
      device = Storage({}, host.nbytes(), adopt(host), &DeviceMemory::get(), true);
    } else if (host.data() != host_address(device.data())) {
      device.set_data_ptr_noswap(adopt(host));
      device.set_nbytes(host.nbytes());
    }
    return device;
  }

  static DataPtr adopt(const Storage& host) {
    return DeviceMemory::get().adopt(borrowed(host.mutable_data(), host), host.nbytes());
  }

  // Host memory that keeps its owner alive.
  static DataPtr borrowed(void* address, const Storage& owner) {
    return {address, new Storage(owner), [](void* kept) { delete static_cast<Storage*>(kept); }, Device(c10::kCPU)};
  }

  std::unordered_map<c10::StorageImpl*, Storage> host_storages_, device_storages_;
  std::unordered_map<c10::TensorImpl*, Tensor> host_tensors_, device_tensors_;
};

// A host tensor with the same layout, over memory of its own.
Tensor scratch_like(const Tensor& like) {
  Storage storage({}, Region(like).extent(), c10::GetCPUAllocator());
  return tensor_over(std::move(storage), kHostKeys, like, 0);
}

// What a kernel on `stream` finds in a tensor that it reads.
Tensor input_on_host(const Tensor& tensor, StreamKey stream, HostViews& views) {
  if (!tensor.is_cuda() || !begin_use(tensor, stream)) return views.on_host(tensor);
  const Tensor poisoned = scratch_like(tensor);
  Region(poisoned).poison();
  return poisoned;
}

// The one device on which a kernel runs. Of host tensors, it may read only scalars and indices.
Device common_device(const c10::OperatorHandle& op, c10::ArrayRef<IValue> values) {
  const auto name = name_of(op);
  std::optional<Device> common;
  for (const IValue& value : values) {
    if (!common && value.isDevice() && value.toDevice().is_cuda()) common = {kCUDA, checked(value.toDevice().index())};
    each_tensor(value, [&](const Tensor& tensor) { common = !common && tensor.is_cuda() ? tensor.device() : common; });
  }
  const Device device = common.value_or(Device(kCUDA, current_index));
  for (size_t place = 0; place < values.size(); ++place) {
    const auto& argument = op.schema().arguments()[place];
    const bool may_be_on_host = (kIndexing.contains(name) && argument.name() == "indices") ||
                                (name.starts_with("_foreach_") && argument.name() == "scalars");
    each_tensor(values[place], [&](const Tensor& tensor) {
      const bool is_scalar = !tensor.dim() && !is_written(argument) && !kRefuseHostScalars.contains(name);
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && (is_scalar || may_be_on_host)),
                  "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
                  tensor.device(), "! (when checking argument ", argument.name(), " of ", op.schema().name(), ")");
    });
  }
  return device;
}

// Returns whether the host waits for the kernel.
bool count_kernel(const c10::OperatorHandle& op, c10::ArrayRef<IValue> values) {
  const auto name = name_of(op);
  bool blocks = false;
  const auto synchronise = [&](std::string_view cause) {
    count_synchronisation(cause);
    blocks = true;
  };
  if (!kLaunchNothing.contains(name)) count("launches", name);
  if (kSynchronise.contains(name)) synchronise(name == "_local_scalar_dense" ? "item" : name);
  if (name == "repeat_interleave" && values[1].isNone()) synchronise(name);
  if (kIndexing.contains(name)) {
    const bool is_fill = name != "index" && values[2].toTensor().is_cpu() && !values[3].toBool();  // x[mask] = 0
    each_tensor(values[1], [&](const Tensor& index) {
      if (index.is_cpu()) {
        count("pageable_copies");
        count("bytes_to_device", "", index.nbytes());
        synchronise("copy to device");
      } else if (index.scalar_type() == at::kBool && !is_fill) {
        synchronise("nonzero");
      }
    });
  }
  return blocks;
}

// Whether CUDA does a foreach operator in one kernel. If not, it goes tensor by tensor.
bool is_fusable(const c10::OperatorHandle& op, c10::ArrayRef<IValue> values) {
  const auto first = values[0].toTensorVector();
  for (const IValue& value : values) {
    if (!value.isTensorList()) continue;
    const auto list = value.toTensorVector();
    if (list.size() != first.size()) return false;
    for (size_t place = 0; place < list.size(); ++place) {
      const Tensor &tensor = list[place], &typical = name_of(op) == "_foreach_copy_" ? list[0] : first[0];
      if (tensor.device() != first[0].device() || tensor.dtype() != typical.dtype()) return false;
      if (!tensor.is_non_overlapping_and_dense() || tensor.sizes() != first[place].sizes()) return false;
      if (tensor.strides() != first[place].strides() && !(tensor.is_contiguous() && first[place].is_contiguous()))
        return false;
    }
  }
  return true;
}

// Only on CUDA does softmax go between half and float by itself, and histc take integers.
void call_host_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto name = name_of(op);
  std::optional<at::ScalarType> narrowed;
  if ((name == "_softmax" || name == "_log_softmax") && stack.size() == 3 && stack[2].toBool())
    stack = {stack[0].toTensor().to(at::kFloat), stack[1], false};
  if (name.ends_with("softmax_backward_data") && stack.size() == 4)
    narrowed = std::exchange(stack[3], stack[0].toTensor().scalar_type()).toScalarType();
  if (name == "histc" && stack.size() == 4 && !stack[0].toTensor().is_floating_point())
    narrowed = std::exchange(stack[0], stack[0].toTensor().to(at::kDouble)).toTensor().scalar_type();
  op.redispatchBoxed(kHostKeys, &stack);
  if (narrowed) stack[0] = stack[0].toTensor().to(*narrowed);
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const auto& returns = op.schema().returns();
  const bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  if (is_view || (name_of(op).starts_with("_foreach_") && !is_fusable(op, torch::jit::last(*stack, arguments.size()))))
    return op.redispatchBoxed(kHostKeys, stack);  // that code is the same for all devices

  const auto values = torch::jit::pop(*stack, arguments.size());
  const c10::DeviceGuard on_device(common_device(op, values));
  const c10::impl::ExcludeDispatchKeyGuard plainly(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                   c10::autocast_dispatch_keyset);
  const bool blocks = count_kernel(op, values), touches_data = !kTouchNoData.contains(name_of(op));
  const StreamKey stream = current_stream(current_index);

  std::vector<Tensor> read, written;
  for (size_t place = 0; place < values.size(); ++place)
    if (is_written(arguments[place])) each_tensor(values[place], [&](const Tensor& each) { written.push_back(each); });
  for (const Tensor& tensor : written) tensor.storage().mutable_data();  // parts a lazy copy from its original

  HostViews views;
  torch::jit::Stack on_host;
  bool needs_generator = op.hasTag(at::Tag::nondeterministic_seeded);
  for (size_t place = 0; place < values.size(); ++place) {
    const IValue& value = values[place];
    if (arguments[place].name() == "generator") {
      const auto generator = value.isNone() ? default_generator(current_index) : value.toGenerator();
      on_host.emplace_back(at::detail::createCPUGenerator(next_kernel_seed(generator)));
      needs_generator = false;
    } else if (value.isDevice()) {
      on_host.emplace_back(Device(c10::kCPU));
    } else if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device() == on_device.current_device(), "Attempted to set the storage of a tensor "
                  "on ", on_device.current_device(), " to a storage on different device ", value.toStorage().device());
      on_host.emplace_back(views.on_host(value.toStorage()));
    } else {
      const bool is_input = touches_data && !is_written(arguments[place]);
      on_host.push_back(map_tensors(value, [&](const Tensor& tensor) {
        if (is_input) return input_on_host(read.emplace_back(tensor), stream, views);
        if (touches_data) begin_use(tensor, stream);
        return views.on_host(tensor);
      }));
    }
  }
  std::optional<BorrowedHostGenerator> borrowed;
  if (needs_generator) borrowed.emplace(next_kernel_seed(default_generator(current_index)));
  call_host_kernel(op, on_host);

  for (const Tensor& tensor : written)
    if (tensor.is_cuda()) views.write_back(tensor);
  for (const IValue& result : on_host) {
    stack->push_back(map_tensors(result, [&](const Tensor& host) {
      const Tensor tensor = views.on_device(host);
      const auto is_alias = [&](const Tensor& input) { return input.is_alias_of(tensor); };
      if (std::ranges::none_of(read, is_alias) && (written.empty() || !returns[0].alias_info()))
        written.push_back(tensor);
      return tensor;
    }));
  }
  if (touches_data) note_operation(stream, read, written, nullptr);
  if (blocks) host_waits_for_stream(stream);
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  at::globalContext().lazyInitDevice(kCUDA);
  const c10::DeviceGuard on_device(device.value_or(kCUDA));
  return at::detail::empty_generic(size, &DeviceMemory::get(), kDeviceKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  at::globalContext().lazyInitDevice(kCUDA);
  const c10::DeviceGuard on_device(device.value_or(kCUDA));
  return at::detail::empty_strided_generic(size, stride, &DeviceMemory::get(), kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

torch::CppFunction kernel() { return torch::CppFunction::makeFromBoxedFunction<&run_kernel>(); }

}  // namespace
