// Device memory and pinned memory. Both are the host's, with a record of who has used them.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <bit>
#include <bitset>
#include <map>
#include <unordered_map>

#include "streams.h"

namespace simulated {

constexpr int PINNED = -1;  // in place of a stream

struct Access {
  int stream;
  int64_t task;
  const char *begin, *end;
  bool writes;
};

// A copy to pinned memory that the device has made and the host has not waited for.
struct Arrival {
  int stream;
  int64_t task;
  std::function<void()> write;
};

struct Block {
  c10::DataPtr memory;
  size_t bytes;  // that it really has
  int64_t size;  // as counted
  int owner;     // the stream that it was allocated on
  bool mapped = false;  // pinned memory that tensors of a device lie in
  std::bitset<STREAMS> recorded;
  std::optional<Clock> freed;  // the owner's clock then
  std::vector<Access> accesses;
  std::vector<Arrival> arrivals;
  char* begin() const { return static_cast<char*>(memory.get()); }
};
using Handle = std::shared_ptr<Block>;  // queued tasks keep one, so a mistake never crashes

struct Usage {
  int64_t held, peak;
};
inline Usage usage[DEVICES];
// By address: copy-on-write needs a `DataPtr` whose context is its address, as CUDA's is.
inline auto& live_blocks = *new std::unordered_map<const void*, Handle>;
inline auto& pinned_blocks = *new std::map<const void*, Block*>;
inline auto& awaited = *new std::vector<std::weak_ptr<Block>>;
// Other streams' uses of memory that was freed too early. The next block of the stream reuses it.
inline auto& inherited = *new std::array<std::vector<Access>, STREAMS>;

// A NaN in every floating-point format, and a different one each time.
inline void fill_with_garbage(void* begin, size_t bytes) {
  static std::atomic<unsigned> turn;
  uint16_t word = 0x7FF1 + turn++ % 15;
  auto* octets = static_cast<char*>(begin);
  bytes = std::min<size_t>(bytes, 64 << 20);
  memcpy(octets, &word, std::min<size_t>(bytes, 2));
  for (size_t done = 2; done < bytes; done *= 2)
    memcpy(octets + done, octets, std::min(done, bytes - done));
}

inline void count(const Block& block, int sign) {
  int64_t change = sign * block.size;
  if (block.owner == PINNED) {
    panel.pinned_peak = std::max(panel.pinned_peak, panel.pinned += change);
    return;
  }
  Usage& here = usage[block.owner / STREAMS_EACH];
  TORCH_CHECK_WITH(OutOfMemoryError, change < 0 || here.held + change <= panel.capacity,
                   "CUDA out of memory. Tried to allocate ", change, " bytes.");
  here.peak = std::max(here.peak, here.held += change);
  panel.peak = std::max(panel.peak, panel.held += change);
}

inline void release(void* address) {
  Lock lock(mutex);
  Handle handle = std::move(live_blocks.extract(address).mapped());
  Block& block = *handle;
  count(block, -1);
  if (block.owner == PINNED) return void(pinned_blocks.erase(block.begin()));
  block.freed = now(block.owner);
  for (const Access& access : block.accesses)
    if (access.task > (*block.freed)[access.stream] && !block.recorded[access.stream])
      inherited[block.owner].push_back(access);
}

inline Block* pinned_block_at(const void* address) {
  Lock lock(mutex);
  auto after = pinned_blocks.upper_bound(address);
  if (after == pinned_blocks.begin()) return nullptr;
  Block* block = std::prev(after)->second;
  return address < block->begin() + block->bytes ? block : nullptr;
}

inline Handle block_of(const c10::DataPtr& data) {
  Lock lock(mutex);
  Block* around = data.device().is_cuda() ? pinned_block_at(data.get()) : nullptr;
  auto found = live_blocks.find(around ? around->begin() : data.get());
  return found == live_blocks.end() ? nullptr : found->second;
}

// Turns memory of the host into memory of a stream's device, or into pinned memory.
inline c10::DataPtr adopt(c10::DataPtr memory, size_t bytes, int owner) {
  auto device = owner == PINNED ? c10::Device(c10::kCPU)
                                : c10::Device(c10::kCUDA, owner / STREAMS_EACH);
  if (!bytes) return {nullptr, device};
  Lock lock(mutex);
  auto block = std::make_shared<Block>();
  block->memory = std::move(memory);
  block->owner = owner;
  block->bytes = bytes;
  block->size = owner == PINNED ? std::bit_ceil(bytes) : (bytes + 511) & ~size_t(511);
  count(*block, +1);
  char* begin = block->begin();
  if (owner == PINNED) {
    pinned_blocks[begin] = block.get();
  } else {  // the stream's earlier kernels may still be using these bytes under another name
    block->accesses = std::exchange(inherited[owner], {});
    block->accesses.push_back({owner, now(owner)[owner], nullptr, nullptr, true});
    for (Access& access : block->accesses) access.begin = begin, access.end = begin + bytes;
  }
  live_blocks[begin] = block;
  return {begin, begin, release, device};
}

inline c10::DataPtr allocate(size_t bytes, int owner) {
  if (owner != PINNED)
    TORCH_CHECK_WITH(OutOfMemoryError, int64_t(bytes) <= panel.capacity,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
  c10::DataPtr memory = c10::GetCPUAllocator()->allocate(bytes);
  if (bytes) fill_with_garbage(memory.get(), bytes);
  return adopt(std::move(memory), bytes, owner);
}

inline void protect(const c10::DataPtr& data, int stream) {
  Lock lock(mutex);
  if (Handle block = block_of(data); block && !block->mapped) block->recorded.set(stream);
}

inline void deliver(Block& block, const Clock& clock) {
  std::erase_if(block.arrivals, [&](const Arrival& arrival) {
    bool due = arrival.task <= clock[arrival.stream];
    if (due) arrival.write();
    return due;
  });
}

inline void show_host_its_copies() {
  std::erase_if(awaited, [](const std::weak_ptr<Block>& weak) {
    Handle block = weak.lock();
    if (block) deliver(*block, host);
    return !block || block->arrivals.empty();
  });
}

// The bytes of a block that a task reads or writes.
struct Use {
  Handle block;
  const char *begin, *end;
  bool writes;
};

inline Use use_of(const at::Tensor& tensor, bool writes) {
  if (!tensor.numel()) return {};
  int64_t span = 1;
  for (int d = 0; d < tensor.dim(); ++d) span += (tensor.size(d) - 1) * tensor.stride(d);
  auto* begin = static_cast<const char*>(tensor.storage().data());
  begin += tensor.storage_offset() * tensor.itemsize();
  Handle block = block_of(tensor.storage().data_ptr());
  if (block && block->mapped && tensor.is_cuda()) {
    Lock lock(mutex);
    panel.across += std::min(span, tensor.numel()) * tensor.itemsize();
  }
  return {block, begin, begin + span * tensor.itemsize(), writes};
}

// Notes a task's uses. True if a GPU could have run another use of those bytes at the same time.
inline bool races(const Task& task, const std::vector<Use>& uses) {
  bool found = false;
  for (const Use& use : uses) {
    if (!use.block || (use.block->owner == PINNED && !use.block->mapped)) continue;
    Block& block = *use.block;
    found |= block.freed && (*block.freed)[task.stream] < task.number() &&
             !block.recorded[task.stream];
    std::erase_if(block.accesses, [&](const Access& old) {
      bool ordered = old.task <= task.clock[old.stream];
      found |= !ordered && (old.writes || use.writes) && old.begin < use.end && use.begin < old.end;
      bool covered = use.begin <= old.begin && old.end <= use.end && use.writes >= old.writes;
      return ordered && covered;
    });
    size_t most = block.mapped ? 1024 : 64;  // many tensors share a mapped block
    if (block.accesses.size() == most) block.accesses.erase(block.accesses.begin());
    block.accesses.push_back({task.stream, task.number(), use.begin, use.end, use.writes});
  }
  panel.races += found;
  return found;
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return simulated::allocate(bytes, current_stream(current_device));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream s) override {
    protect(data, number_of(s));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* each : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes})
      (*each)[0].current = usage[device].held, (*each)[0].peak = usage[device].peak;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override { usage[device].peak = usage[device].held; }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {panel.capacity - usage[device].held, panel.capacity};
  }
};

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return simulated::allocate(bytes, PINNED); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

inline auto* device_memory = new DeviceMemory;
inline auto* pinned_memory = new PinnedMemory;

}  // namespace simulated
