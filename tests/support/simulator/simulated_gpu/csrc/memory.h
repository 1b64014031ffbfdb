// The allocators of device memory and pinned host memory.

#pragma once

#include "races.h"

namespace {

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  static DeviceMemory& get() {
    static auto* memory = new DeviceMemory;
    return *memory;
  }

  DataPtr allocate(size_t bytes) override {
    auto block = std::make_unique<Block>(bytes, checked(current_index));
    block->host = c10::GetCPUAllocator()->allocate(bytes);
    return Block::hand_out(std::move(block));
  }

  // Make memory that a CPU kernel has filled the current device's.
  DataPtr adopt(DataPtr host, size_t bytes) {
    auto block = std::make_unique<Block>(bytes, checked(current_index));
    block->host = std::move(host);
    return Block::hand_out(std::move(block));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(host_address(to), host_address(from), bytes);
  }
  bool is_simple_data_ptr(const DataPtr& data) const override { return data.get_deleter() == &Block::release; }
  bool initialized() override { return cards_at_start.has_value(); }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const DataPtr& data, Stream stream) override { record_stream(data.get(), key_of(stream)); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    Lock lock(mutex_);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = used_[checked(index)];
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex index) override {
    Lock lock(mutex_);
    used_[checked(index)].reset_accumulated();
  }
  void resetPeakStats(DeviceIndex index) override {
    Lock lock(mutex_);
    used_[checked(index)].reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    Lock lock(mutex_);
    return {capacity - used_[checked(index)].current, capacity};
  }

 private:
  struct Block {
    DataPtr host;
    size_t wanted, bytes;  // the second is rounded up as by torch's caching allocator
    DeviceIndex index;

    Block(size_t size, DeviceIndex on) : wanted(size), bytes((size + 511) / 512 * 512), index(on) {
      get().take(bytes, index);
    }
    ~Block() {
      if (is_bad_fork) return;  // a lock may have been held at the fork
      note_release(host.get());
      get().give_back(bytes, index);
    }
    static void release(void* block) { delete static_cast<Block*>(block); }
    static DataPtr hand_out(std::unique_ptr<Block> owned) {
      Block* block = owned.release();
      note_allocation(block->host.get(), block->wanted, block->index);
      return {device_address(block->host.get()), block, &release, Device(kCUDA, block->index)};
    }
  };

  void take(size_t bytes, DeviceIndex index) {
    using c10::CachingAllocator::format_size;
    TORCH_CHECK(!is_bad_fork, "CUDA error: initialization error. A forked process cannot use its parent's CUDA.");
    Lock lock(mutex_);
    const size_t free = capacity - used_[index].current;
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= free, "CUDA out of memory. Tried to allocate ", format_size(bytes),
                     ". GPU ", int(index), " has a total capacity of ", format_size(capacity), " of which ",
                     format_size(free), " is free.");
    used_[index].increase(bytes);
  }

  void give_back(size_t bytes, DeviceIndex index) {
    Lock lock(mutex_);
    used_[index].decrease(bytes);
  }

  std::mutex mutex_;
  c10::CachingAllocator::Stat used_[kMostDevices];
};

class PinnedMemory final : public c10::Allocator {
 public:
  static PinnedMemory& get() {
    static auto* memory = new PinnedMemory;
    return *memory;
  }

  DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(!is_bad_fork, "CUDA error: initialization error. A forked process cannot pin memory.");
    if (!bytes) return {nullptr, Device(c10::kCPU)};
    const auto block = std::make_shared<Block>(bytes);
    void* data = block->host.get();
    Lock lock(mutex_);
    blocks_[data] = block;
    return {data, data, &release, Device(c10::kCPU)};
  }

  // The allocation that has this address, if it is pinned. It lives as long as the result does.
  std::shared_ptr<void> block_at(const void* address) {
    Lock lock(mutex_);
    const auto next = blocks_.upper_bound(address);
    if (next == blocks_.begin()) return nullptr;
    const auto& [begin, block] = *std::prev(next);
    return address < static_cast<const char*>(begin) + block->bytes ? block : nullptr;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  std::atomic<int64_t> current = 0, peak = 0;  // in bytes

 private:
  struct Block {
    DataPtr host;
    size_t bytes;

    explicit Block(size_t size) : host(c10::GetCPUAllocator()->allocate(size)), bytes(size) {
      Lock lock(get().mutex_);
      get().peak = std::max<int64_t>(get().peak, get().current += bytes);
    }
    ~Block() { get().current -= bytes; }
  };

  static void release(void* data) {
    if (is_bad_fork) return;
    Lock lock(get().mutex_);
    get().blocks_.erase(data);
  }

  std::mutex mutex_;
  std::map<const void*, std::shared_ptr<Block>> blocks_;
};

}  // namespace
