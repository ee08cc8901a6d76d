// Like CUDA's, a generator is a seed and an offset, which each random kernel advances at launch.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "streams.h"

namespace simulated {

struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state[0];
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    memcpy(bytes.mutable_data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(state, bytes.data(), sizeof state);
  }
  Generator* clone_impl() const override {
    auto* twin = new Generator(device().index());
    memcpy(twin->state, state, sizeof state);
    return twin;
  }

  // The CPU's generator for one kernel. It keeps only 32 bits of a seed, hence the mixing.
  at::Generator for_one_kernel() {
    std::lock_guard<std::mutex> lock(mutex_);
    uint64_t mixed = state[0] * 0x9E3779B97F4A7C15 + (state[1] += 4);
    mixed = (mixed ^ mixed >> 31) * 0xD6E8FEB86659FD93;
    return at::detail::createCPUGenerator(mixed >> 32);
  }
};

inline const at::Generator& default_generator(int device) {
  static auto* all =
      new at::Generator[DEVICES]{at::make_generator<Generator>(0), at::make_generator<Generator>(1)};
  return all[device];
}

}  // namespace simulated
