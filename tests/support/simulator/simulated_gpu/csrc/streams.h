// Which work is known to end before which. Kernels run when they are called, so this order is kept with vector clocks.

#pragma once

#include "devices.h"

namespace {

using StreamKey = int64_t;
using Clock = std::map<StreamKey, int64_t>;  // of each stream, how many operations have ended

struct Stamp {
  StreamKey stream;
  int64_t time;
};

std::mutex order_mutex;  // guards the state of this file and of races.h
auto& stream_clocks = *new std::map<StreamKey, Clock>;
auto& host_clock = *new Clock;

StreamKey key_of(DeviceIndex index, c10::StreamId id) { return id * kMostDevices + index; }
StreamKey key_of(const Stream& stream) { return key_of(stream.device_index(), stream.id()); }
StreamKey current_stream(DeviceIndex index) { return key_of(index, current_streams[index]); }

bool includes(const Clock& clock, Stamp stamp) {
  const auto found = clock.find(stamp.stream);
  return found != clock.end() && found->second >= stamp.time;
}

bool has_ended(Stamp stamp) { return includes(host_clock, stamp); }

bool has_ended(const Clock& clock) {
  return std::ranges::all_of(clock, [](const auto& entry) { return has_ended(Stamp{entry.first, entry.second}); });
}

// Whether work that is queued on `stream` now comes after `stamp`.
bool precedes(Stamp stamp, StreamKey stream) {
  return stamp.stream == stream || has_ended(stamp) || includes(stream_clocks[stream], stamp);
}

void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, time] : other) into[stream] = std::max(into[stream], time);
}

Stamp next_stamp(StreamKey stream) { return {stream, ++stream_clocks[stream][stream]}; }

void stream_waits_for_stream(StreamKey waiting, StreamKey other) {
  Lock lock(order_mutex);
  merge(stream_clocks[waiting], stream_clocks[other]);
}

}  // namespace
