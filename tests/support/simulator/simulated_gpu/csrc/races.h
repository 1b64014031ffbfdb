// Turns a missing wait into a wrong value.
//
// Device memory has the values that a correct program would see, and a record of the accesses that may still be in
// flight. An access that no wait orders after a conflicting one reads or writes poison. The host reads pinned memory
// unobserved, so a copy into it is really held back.

#pragma once

#include "streams.h"

namespace {

constexpr int kPoison = 0xFF;  // NaN in every common float type, and -1 in signed integers

// The bytes of a tensor, by host address.
struct Region {
  char *begin = nullptr, *end = nullptr;
  int64_t item_size = 0;
  std::vector<std::pair<int64_t, int64_t>> steps;  // sizes and strides in bytes; none if there are no gaps

  Region() = default;
  Region(char* first, size_t bytes) : begin(first), end(first + bytes) {}
  explicit Region(const Tensor& tensor) : item_size(tensor.itemsize()) {
    if (!tensor.numel()) return;
    begin = static_cast<char*>(host_address(tensor.storage().data())) + tensor.storage_offset() * item_size;
    end = begin + item_size;
    const bool has_gaps = !tensor.is_non_overlapping_and_dense();
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      const int64_t size = tensor.size(dim), stride = tensor.stride(dim) * item_size;
      end += (size - 1) * stride;
      if (has_gaps && stride) steps.emplace_back(size, stride);
    }
  }

  bool operator==(const Region&) const = default;
  size_t extent() const { return end - begin; }

  void each_run(const std::function<void(char*, size_t)>& visit, size_t dim = 0, int64_t offset = 0) const {
    if (dim == steps.size()) return visit(begin + offset, steps.empty() ? extent() : item_size);
    for (int64_t index = 0; index < steps[dim].first; ++index)
      each_run(visit, dim + 1, offset + index * steps[dim].second);
  }

  bool overlaps(const Region& other) const {
    if (end <= other.begin || other.end <= begin) return false;
    if (steps.empty() && other.steps.empty()) return true;
    std::vector<bool> is_own(extent());
    each_run([&](char* run, size_t bytes) { std::fill_n(is_own.begin() + (run - begin), bytes, true); });
    bool found = false;
    other.each_run([&](char* run, size_t bytes) {
      for (char* byte = std::max(run, begin); byte < std::min(run + bytes, end); ++byte) found |= is_own[byte - begin];
    });
    return found;
  }

  void poison() const {
    if (begin) each_run([](char* run, size_t bytes) { std::memset(run, kPoison, bytes); });
  }
};

struct Transfer;

struct Access {
  Stamp stamp;
  Region region;
  bool is_write;
  std::shared_ptr<Transfer> transfer;  // none for an ordinary kernel
};

// One allocation on a device.
struct Buffer {
  StreamKey owner;
  size_t bytes;
  std::vector<Access> accesses;
  std::set<StreamKey> recorded;  // by `record_stream`
};

// What torch's caching allocator would hand out again on one stream, while earlier work may still use it.
struct FreedMemory {
  Clock by_other_streams;
  std::map<size_t, int64_t> by_owner;  // the time of the last use, by size
};

auto& buffers = *new std::unordered_map<const void*, std::shared_ptr<Buffer>>;
auto& freed_memory = *new std::map<StreamKey, FreedMemory>;
auto& pinned_transfers = *new std::vector<std::shared_ptr<Transfer>>;  // in flight, oldest first
const char* late_race = nullptr;  // one that was found after its victim had run, so that only an error can show it

// A copy or an NCCL operation. A race that is found after it has run still spoils its result.
struct Transfer {
  enum Kind { kOnDevice, kToDevice, kToHost, kMessage } kind = kOnDevice;
  Stamp stamp{};
  std::vector<std::pair<std::weak_ptr<Buffer>, Region>> targets;
  bool is_spoiled = false, is_consumed = false;

  std::shared_ptr<void> pinned_block;  // kept, as by torch's caching host allocator
  Region pinned;
  std::vector<char> bytes;  // to the host: the data held back. To the device: what the source must keep holding.

  void spoil() {
    is_spoiled = true;
    if (kind == kToHost) std::ranges::fill(bytes, char(kPoison));
    if (kind == kMessage && targets.empty()) late_race = "a tensor was overwritten while NCCL was sending it";
    for (const auto& [buffer, region] : targets)
      if (!buffer.expired()) region.poison();
  }

  bool is_obsolete() const { return kind == kOnDevice && (targets.empty() || targets[0].first.expired()); }

  void remember_source() { bytes.assign(pinned.begin, pinned.end); }

  void check_source() {
    if (kind != kToDevice || is_spoiled || !std::memcmp(pinned.begin, bytes.data(), bytes.size())) return;
    if (is_consumed) late_race = "pinned memory was overwritten while a copy to the device was reading it";
    spoil();
  }
};

// ----------------------------------------------------------------------------------------------------- device memory

std::shared_ptr<Buffer> buffer_at(const void* address) {
  const auto found = buffers.find(host_address(address));
  return found == buffers.end() ? nullptr : found->second;
}

std::shared_ptr<Buffer> buffer_of(const Tensor& tensor) {
  return tensor.is_cuda() && tensor.numel() ? buffer_at(tensor.storage().data()) : nullptr;
}

void note_allocation(void* address, size_t bytes, DeviceIndex index) {
  if (!address) return;
  Lock lock(order_mutex);
  const auto buffer = buffers[address] = std::make_shared<Buffer>(Buffer{current_stream(index), bytes});
  const Region whole(static_cast<char*>(address), bytes);
  FreedMemory& freed = freed_memory[buffer->owner];
  std::erase_if(freed.by_other_streams, [&](auto& use) { return precedes({use.first, use.second}, buffer->owner); });
  for (const auto& [stream, time] : freed.by_other_streams) buffer->accesses.push_back({{stream, time}, whole, false});
  if (const auto use = freed.by_owner.find(bytes); use != freed.by_owner.end())
    buffer->accesses.push_back({{buffer->owner, use->second}, whole, false});
}

void note_release(void* address) {
  Lock lock(order_mutex);
  const auto buffer = buffer_at(address);
  if (!buffer) return;
  buffers.erase(address);
  FreedMemory& freed = freed_memory[buffer->owner];
  for (const Access& access : buffer->accesses) {
    const auto [stream, time] = access.stamp;
    if (stream == buffer->owner) {
      freed.by_owner[buffer->bytes] = std::max(freed.by_owner[buffer->bytes], time);
    } else if (!precedes(access.stamp, buffer->owner) && !buffer->recorded.contains(stream)) {
      merge(freed.by_other_streams, {{stream, time}});
      if (access.transfer && !access.is_write) access.transfer->spoil();
    }
  }
}

void record_stream(const void* address, StreamKey stream) {
  Lock lock(order_mutex);
  if (const auto buffer = buffer_at(address)) buffer->recorded.insert(stream);
}

// Call this before an operation on `stream` uses `tensor`. Returns whether a write to it may still be in flight.
bool begin_use(const Tensor& tensor, StreamKey stream) {
  Lock lock(order_mutex);
  const auto buffer = buffer_of(tensor);
  if (!buffer) return false;
  const Region region(tensor);
  bool is_race = false;
  for (const Access& access : buffer->accesses) {
    if (!access.is_write) continue;
    Transfer* transfer = access.transfer.get();
    if (!precedes(access.stamp, stream)) {
      is_race = is_race || access.region.overlaps(region);
    } else if (transfer && transfer->kind == Transfer::kToDevice && !transfer->is_consumed &&
               !has_ended(access.stamp) && access.region.overlaps(region)) {
      transfer->check_source();
      transfer->is_consumed = true;
    }
  }
  return is_race;
}

void note_access(const Tensor& tensor, Stamp stamp, bool is_write, const std::shared_ptr<Transfer>& transfer) {
  const auto buffer = buffer_of(tensor);
  if (!buffer) return;
  Region region(tensor);
  // Without this, a loop that never synchronises would take quadratic time.
  std::erase_if(buffer->accesses, [&](const Access& old) {
    if (old.stamp.stream == stamp.stream && (is_write || !old.is_write) && old.region == region) {
      if (old.is_write && old.transfer && old.transfer->kind == Transfer::kOnDevice) old.transfer->targets.clear();
      if (!old.transfer || old.transfer->is_obsolete()) return true;
    }
    return has_ended(old.stamp);
  });
  if (is_write) {
    if (transfer) transfer->targets.emplace_back(buffer, region);
    for (const Access& old : buffer->accesses) {
      if (precedes(old.stamp, stamp.stream) || !old.region.overlaps(region)) continue;
      region.poison();
      if (old.transfer) old.transfer->spoil();
      if (transfer) transfer->is_spoiled = true;
    }
  }
  buffer->accesses.push_back({stamp, std::move(region), is_write, transfer});
}

// ----------------------------------------------------------------------------------------------------- pinned memory

// A change that the device makes to pinned memory must not be taken for the host's.
void change_pinned(const Region& region, const std::function<void()>& change) {
  std::vector<Transfer*> readers;
  for (const auto& each : pinned_transfers)
    if (each->kind == Transfer::kToDevice && each->pinned.overlaps(region)) readers.push_back(each.get());
  for (Transfer* reader : readers) reader->check_source();
  change();
  for (Transfer* reader : readers) reader->remember_source();
}

// What a copy on `stream` finds in pinned memory, which includes data that the host cannot see yet.
void read_pinned(const Region& source, StreamKey stream, char* into) {
  Lock lock(order_mutex);
  std::memcpy(into, source.begin, source.extent());
  for (const auto& each : pinned_transfers) {
    if (each->kind != Transfer::kToHost || !each->pinned.overlaps(source)) continue;
    char *begin = std::max(source.begin, each->pinned.begin), *end = std::min(source.end, each->pinned.end);
    if (precedes(each->stamp, stream))
      std::memcpy(into + (begin - source.begin), each->bytes.data() + (begin - each->pinned.begin), end - begin);
    else
      std::memset(into + (begin - source.begin), kPoison, end - begin);
  }
}

void hold_back(const std::shared_ptr<Transfer>& transfer) {
  if (transfer->kind == Transfer::kToDevice) {
    transfer->remember_source();
  } else {
    for (const auto& old : pinned_transfers) {
      if (!old->pinned.overlaps(transfer->pinned) || precedes(old->stamp, transfer->stamp.stream)) continue;
      old->spoil();
      transfer->spoil();
    }
    change_pinned(transfer->pinned, [&] { transfer->pinned.poison(); });
  }
  pinned_transfers.push_back(transfer);
}

void deliver(const Transfer& transfer) {
  change_pinned(transfer.pinned, [&] {
    std::ranges::copy(transfer.bytes, transfer.pinned.begin);
    for (const auto& later : pinned_transfers)
      if (later->kind == Transfer::kToHost && !has_ended(later->stamp) && later->pinned.overlaps(transfer.pinned))
        later->pinned.poison();
  });
}

// ------------------------------------------------------------------------------------------------ operations and waits

void note_operation(StreamKey stream, c10::ArrayRef<Tensor> reads, c10::ArrayRef<Tensor> writes,
                    const std::shared_ptr<Transfer>& transfer) {
  Lock lock(order_mutex);
  const Stamp stamp = next_stamp(stream);
  for (const Tensor& tensor : reads) note_access(tensor, stamp, false, transfer);
  for (const Tensor& tensor : writes) note_access(tensor, stamp, true, transfer);
  if (transfer) transfer->stamp = stamp;
  if (transfer && transfer->pinned_block) hold_back(transfer);
}

// The caller holds `order_mutex`.
void host_waits_for(const Clock& clock) {
  merge(host_clock, clock);
  for (const auto& transfer : pinned_transfers) {
    if (!has_ended(transfer->stamp)) continue;
    if (transfer->kind == Transfer::kToHost) deliver(*transfer);
    transfer->check_source();
  }
  std::erase_if(pinned_transfers, [](const auto& transfer) {
    if (!has_ended(transfer->stamp)) return false;
    transfer->pinned_block.reset();  // a device buffer's record may outlive the copy
    transfer->bytes = std::vector<char>();
    return true;
  });
  const char* race = std::exchange(late_race, nullptr);
  TORCH_CHECK(!race, "Simulated GPU: a wait is missing: ", race, ".");
}

void host_waits_for_stream(StreamKey stream) {
  Lock lock(order_mutex);
  host_waits_for(stream_clocks[stream]);
}

void host_waits_for_device(DeviceIndex index) {
  Lock lock(order_mutex);
  Clock all;
  for (const auto& [stream, clock] : stream_clocks)
    if (stream % kMostDevices == index) merge(all, clock);
  host_waits_for(all);
}

// Work in flight ends at the second poll: code that trusts the first is wrong, but a loop ends.
bool poll(const Clock& clock, Clock& last_polled) {
  if (has_ended(clock)) return true;
  if (std::exchange(last_polled, clock) != clock) return false;
  host_waits_for(clock);
  return true;
}

// ---------------------------------------------------------------------------------------------------- NCCL operations

auto& messages = *new std::map<int64_t, std::shared_ptr<Transfer>>;  // whose bytes are still moving

int64_t begin_message(Stream on, at::TensorList reads, at::TensorList writes) {
  const StreamKey stream = key_of(on);
  stream_waits_for_stream(stream, current_stream(on.device_index()));
  for (const auto list : {reads, writes}) {
    for (const Tensor& tensor : list) {
      record_stream(tensor.storage().data(), stream);
      if (begin_use(tensor, stream)) Region(tensor).poison();
    }
  }
  const auto transfer = std::make_shared<Transfer>(Transfer{Transfer::kMessage});
  note_operation(stream, reads, writes, transfer);
  Lock lock(order_mutex);
  static int64_t last = 0;
  messages[++last] = transfer;
  return last;
}

// The data that has arrived may have covered the poison.
void finish_message(int64_t ticket) {
  Lock lock(order_mutex);
  const auto transfer = std::move(messages.extract(ticket).mapped());
  if (transfer->is_spoiled && !transfer->targets.empty()) transfer->spoil();
}

}  // namespace
