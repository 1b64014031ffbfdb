// Torch's headers, and the names that all parts share.

#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <torch/library.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <sstream>

namespace {

using at::Tensor;
using c10::DataPtr, c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::kCUDA, c10::Storage, c10::Stream;
using Lock = std::lock_guard<std::mutex>;
using Names = std::set<std::string_view>;

constexpr int kMostDevices = 64;

}  // namespace
