// Which devices there are, and which device and streams a thread is using.

#pragma once

#include "common.h"

namespace {

std::optional<std::vector<int>> cards_at_start;
size_t capacity = 0;  // of each device, in bytes
bool is_bad_fork = false;
thread_local DeviceIndex current_index = 0;
thread_local c10::StreamId current_streams[kMostDevices] = {};

int64_t setting(const char* name) { return std::getenv(name) ? std::atoll(std::getenv(name)) : 0; }

// CUDA_VISIBLE_DEVICES counts up to its first bad entry, and is not read again once CUDA has started.
std::vector<int> visible_cards() {
  if (cards_at_start) return *cards_at_start;
  const int installed = setting("SIMULATED_GPU_COUNT");
  std::vector<int> cards;
  if (const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream text(chosen);
    for (int card; text >> card && card >= 0 && card < installed; text.ignore()) cards.push_back(card);
  } else {
    for (int card = 0; card < installed; ++card) cards.push_back(card);
  }
  return cards;
}

DeviceIndex count_devices() { return cards_at_start ? cards_at_start->size() : visible_cards().size(); }

DeviceIndex checked(DeviceIndex index) {
  if (index < 0) index = current_index;
  TORCH_CHECK(index < count_devices(), "CUDA error: invalid device ordinal");
  return index;
}

// A device address is a host address with one more bit, so that host code that follows it crashes, as it would.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;
void* device_address(const void* host) { return reinterpret_cast<void*>(host ? uintptr_t(host) | kDeviceBit : 0); }
void* host_address(const void* device) { return reinterpret_cast<void*>(uintptr_t(device) & ~kDeviceBit); }

}  // namespace
