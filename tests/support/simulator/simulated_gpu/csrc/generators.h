// Each device's random number generator.

#pragma once

#include "devices.h"

namespace {

// The state is a seed and an offset, as Philox's is. Each kernel draws from a CPU generator seeded with a hash of both.
struct Generator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  } state;

  explicit Generator(DeviceIndex index) : GeneratorImpl({kCUDA, index}, c10::DispatchKeySet(DispatchKey::CUDA)) {}

  uint64_t next_kernel_seed() {
    Lock lock(mutex_);
    return mix(mix(state.seed) + (state.offset += 4));
  }
  static uint64_t mix(uint64_t bits) {  // SplitMix64's
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override { return (state = {c10::detail::getNonDeterministicRandom(), 0}).seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->state = state;
    return copy;
  }
};

const at::Generator& default_generator(DeviceIndex index) {
  static const auto* generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (int each = 0; each < kMostDevices; ++each) made->push_back(at::make_generator<Generator>(each));
    return made;
  }();
  return (*generators)[checked(index)];
}

uint64_t next_kernel_seed(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  return generator.get<Generator>()->next_kernel_seed();
}

// For kernels that take no generator, such as dropout's: on the CPU they draw from the default one.
struct BorrowedHostGenerator {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  Tensor saved = generator.get_state();

  explicit BorrowedHostGenerator(uint64_t seed) { generator.set_current_seed(seed); }
  ~BorrowedHostGenerator() { generator.set_state(saved); }
};

}  // namespace
