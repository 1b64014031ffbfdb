// What the process has asked of its devices.

#pragma once

#include "common.h"

namespace {

std::mutex counters_mutex;
auto& counters = *new std::map<std::string, int64_t>;  // never destroyed, since threads may outlive `main`
int sync_debug_mode = 0;

void count(const std::string& kind, std::string_view cause = "", int64_t amount = 1) {
  Lock lock(counters_mutex);
  counters[kind] += amount;
  if (!cause.empty()) counters[kind + "/" + std::string(cause)] += amount;
}

void count_synchronisation(std::string_view cause) {
  count("synchronisations", cause);
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation: ", cause);
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation: ", cause);
}

}  // namespace
