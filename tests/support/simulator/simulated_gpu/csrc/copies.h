// Copies to, from and between devices.

#pragma once

#include "kernels.h"

namespace {

// Returns whether the host waits for the copy.
bool count_copy(const Tensor& to, const Tensor& from, bool non_blocking, bool is_pinned) {
  if (to.is_cuda() && from.is_cuda()) {
    count("launches", "copy_");
    return false;
  }
  count(to.is_cuda() ? "bytes_to_device" : "bytes_to_host", "", to.nbytes());
  if (to.is_cuda() && !is_pinned) count("pageable_copies");
  const bool blocks = !non_blocking || !(to.is_cuda() || is_pinned);
  if (blocks) count_synchronisation(to.is_cuda() ? "copy to device" : "copy to host");
  return blocks;
}

// Torch copies a host tensor with gaps through a pageable one.
std::shared_ptr<void> pinned_block_of(const Tensor& tensor) {
  if (!tensor.is_cpu() || !Region(tensor).steps.empty()) return nullptr;
  return PinnedMemory::get().block_at(tensor.storage().data());
}

void run_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto values = torch::jit::pop(*stack, 3);
  const Tensor &to = values[0].toTensor(), &from = values[1].toTensor(), &host = to.is_cuda() ? from : to;
  const c10::DeviceGuard on_device(to.is_cuda() ? to.device() : from.device());
  const c10::impl::ExcludeDispatchKeyGuard plainly(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                   c10::autocast_dispatch_keyset);
  to.storage().mutable_data();  // parts a lazy copy from its original

  // Between devices, torch makes each one's current stream wait for the other's.
  const StreamKey stream = current_stream(current_index);
  const StreamKey source_stream = from.is_cuda() ? current_stream(from.get_device()) : stream;
  if (source_stream != stream) stream_waits_for_stream(stream, source_stream);

  const auto pinned_block = to.numel() ? pinned_block_of(host) : nullptr;
  const bool blocks = to.numel() && count_copy(to, from, values[2].toBool(), pinned_block != nullptr);
  const auto transfer = std::make_shared<Transfer>();
  HostViews views;
  Tensor target = views.on_host(to), source = input_on_host(from, stream, views);
  begin_use(to, stream);
  if (pinned_block) {
    transfer->kind = to.is_cuda() ? Transfer::kToDevice : Transfer::kToHost;
    transfer->pinned_block = pinned_block;
    transfer->pinned = Region(host);
    (to.is_cuda() ? source : target) = scratch_like(host);
    if (to.is_cuda()) read_pinned(transfer->pinned, stream, Region(source).begin);
  } else if (blocks) {
    host_waits_for_stream(stream);  // pinned memory with gaps may still be due data
  }

  torch::jit::Stack on_host = {target, source, false};
  op.redispatchBoxed(kHostKeys, &on_host);
  if (transfer->kind == Transfer::kToHost) transfer->bytes.assign(Region(target).begin, Region(target).end);
  note_operation(stream, from, to, transfer);
  if (source_stream != stream) stream_waits_for_stream(source_stream, stream);
  if (blocks) host_waits_for_stream(stream);
  stack->push_back(values[0]);
}

}  // namespace
