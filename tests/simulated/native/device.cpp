// Registers the simulated device with torch as "cuda". One translation unit, as headers are slow.
#include <ATen/detail/CUDAHooksInterface.h>

#include "operators.h"

using namespace simulated;

namespace at {

struct CUDAHooks final : CUDAHooksInterface {  // torch looks for this name
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return DEVICES; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  Allocator* getCUDADeviceAllocator() const override { return device_memory; }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  bool isPinnedPtr(const void* address) const override { return pinned_block_at(address); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index_of({kCUDA, index}));
  }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<simulated::Generator>(index);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

REGISTER_ALLOCATOR(kCUDA, device_memory)
C10_REGISTER_GUARD_IMPL(CUDA, Driver);

}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, library) { register_operators(library); }

TORCH_LIBRARY(simulated, library) {
  library.def("default_generator", [](int64_t device) { return default_generator(device); });
  library.def("swap_memory", [](c10::Storage a, c10::Storage b) {
    size_t bytes = a.nbytes();
    a.set_nbytes(b.nbytes());
    b.set_nbytes(bytes);
    b.set_data_ptr_noswap(a.set_data_ptr(std::move(b.mutable_data_ptr())));
  });
}

extern "C" {

Panel* simulated_panel() { return &panel; }

int simulated_exchange_device(int index) {
  return index < 0 ? current_device : std::exchange(current_device, index);
}

// Kernels can address pinned memory, and no other memory of the host.
bool simulated_map(const void* address) {
  Lock lock(mutex);
  Block* block = pinned_block_at(address);
  if (block && !std::exchange(block->mapped, true))
    for (const Arrival& arrival : std::exchange(block->arrivals, {})) arrival.write();
  return block || live_blocks.contains(address);
}

// Between these two calls, host code stands in for kernels that reach memory by its address.
void simulated_enter_kernel(int device, int launches) {
  Lock lock(mutex);
  if (inside_kernel++) return;
  panel.launches += launches;
  run_up_to(next_task(current_stream(device)).clock);
}

void simulated_leave_kernel() { --inside_kernel; }
}
