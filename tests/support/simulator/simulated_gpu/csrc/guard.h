// Torch's interface to devices, streams and events.

#pragma once

#include "counters.h"
#include "races.h"

namespace {

void synchronise_device(DeviceIndex index) {
  count_synchronisation("synchronize");
  host_waits_for_device(checked(index));
}

struct Event {
  std::chrono::steady_clock::time_point time;
  Clock clock, last_polled;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Event& event_at(void* event) { return *static_cast<Event*>(event); }
  static Stream stream(Device on, c10::StreamId id) { return Stream(Stream::UNSAFE, {kCUDA, checked(on.index())}, id); }

  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return count_devices(); }
  Device getDevice() const override { return {kCUDA, current_index}; }
  void setDevice(Device device) const override { current_index = checked(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  Device exchangeDevice(Device next) const override {
    return {kCUDA, std::exchange(current_index, checked(next.index()))};
  }
  void synchronizeDevice(DeviceIndex index) const override { synchronise_device(index); }

  Stream getStream(Device device) const override { return stream(device, current_streams[checked(device.index())]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> last = 0;
    return stream(device, ++last);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[checked(next.device_index())], next.id()));
  }
  bool queryStream(const Stream& on) const override {
    static auto& last_polled = *new std::map<StreamKey, Clock>;
    Lock lock(order_mutex);
    return poll(stream_clocks[key_of(on)], last_polled[key_of(on)]);
  }
  void synchronizeStream(const Stream& on) const override {
    count_synchronisation("synchronize");
    host_waits_for_stream(key_of(on));
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& on) const override {
    record_stream(data.get(), key_of(on));
  }

  void record(void** event, const Stream& on, DeviceIndex, c10::EventFlag) const override {
    Lock lock(order_mutex);
    if (!*event) *event = new Event;
    event_at(*event) = {std::chrono::steady_clock::now(), stream_clocks[key_of(on)]};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const Stream& on) const override {
    Lock lock(order_mutex);
    if (event) merge(stream_clocks[key_of(on)], event_at(event).clock);
  }
  bool queryEvent(void* event) const override {
    Lock lock(order_mutex);
    return !event || poll(event_at(event).clock, event_at(event).last_polled);
  }
  void synchronizeEvent(void* event) const override {
    count_synchronisation("synchronize");
    Lock lock(order_mutex);
    if (event) host_waits_for(event_at(event).clock);
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time).count();
  }
};

}  // namespace
