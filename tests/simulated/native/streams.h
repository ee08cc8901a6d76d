// Streams, events, and what the host has waited for.
//
// The schedule is a legal one that is hard on careless code: a default stream runs a kernel at
// once, and everything else runs only when something needs it. Vector clocks say what is ordered.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <deque>
#include <functional>
#include <mutex>

namespace simulated {

constexpr int DEVICES = 2, STREAMS_EACH = 16, STREAMS = DEVICES * STREAMS_EACH;

// Python reads and writes this. `Panel` in library.py has the same fields.
struct Panel {
  int64_t launches, waits, races, across;
  int64_t held, peak, pinned, pinned_peak;
  int64_t capacity, without_fp64, lagging, sync_debug_mode;
};
inline Panel panel;

// Guards all state. Its holder never needs the GIL, since a thread that frees a tensor has that.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// For each stream, how many of its tasks come before some moment.
struct Clock : std::array<int64_t, STREAMS> {
  void join(const Clock& other) {
    for (int s = 0; s < STREAMS; ++s) (*this)[s] = std::max((*this)[s], other[s]);
  }
};

struct Task {
  int stream;
  Clock clock;  // counts the task itself
  std::function<void(const Task&)> work;
  int64_t number() const { return clock[stream]; }
};

struct Queue {
  Clock clock{};
  std::deque<Task> tasks;
};

inline auto& queues = *new std::array<Queue, STREAMS>;  // never destroyed: tensors outlive statics
inline Clock host{};
inline thread_local int current_device = 0;
inline thread_local int current_ids[DEVICES] = {};
inline thread_local int inside_kernel = 0;  // what stands in for a kernel is not counted

inline int index_of(c10::Device device) {
  int index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < DEVICES, "CUDA error: invalid device ordinal");
  return index;
}
inline int number_of(c10::Stream s) { return index_of(s.device()) * STREAMS_EACH + s.id(); }
inline int current_stream(int device) { return device * STREAMS_EACH + current_ids[device]; }
inline bool is_default(int stream) { return stream % STREAMS_EACH == 0; }

// Whatever is queued from now on comes after all that the host has waited for.
inline Clock& now(int stream) {
  queues[stream].clock.join(host);
  return queues[stream].clock;
}

inline void run_up_to(const Clock& clock) {
  for (int s = 0; s < STREAMS; ++s) {
    auto& tasks = queues[s].tasks;
    while (!tasks.empty() && tasks.front().number() <= clock[s]) {
      Task task = std::move(tasks.front());
      tasks.pop_front();
      Clock before = task.clock;
      --before[s];
      run_up_to(before);
      task.work(task);
    }
  }
}

inline Task next_task(int stream) {
  ++now(stream)[stream];
  return {stream, queues[stream].clock, nullptr};
}

inline void defer(int stream, std::function<void(const Task&)> work) {
  Task task = next_task(stream);
  task.work = std::move(work);
  queues[stream].tasks.push_back(std::move(task));
}

inline void order_after(int stream, Clock clock) {
  now(stream).join(clock);
  if (is_default(stream)) run_up_to(clock);
}

inline void show_host_its_copies();  // in memory.h

inline void host_learns(Clock clock) {
  run_up_to(clock);
  host.join(clock);
  show_host_its_copies();
}

inline void host_waits(Clock clock) {
  if (inside_kernel) return run_up_to(clock);
  TORCH_CHECK(panel.sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (panel.sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
  ++panel.waits;
  host_learns(clock);
}

// Unfinished work is first reported as such, so that both branches of a caller run.
inline bool poll(const Clock& clock, bool& asked) {
  bool finished = true;
  for (int s = 0; s < STREAMS; ++s) finished &= clock[s] <= host[s];
  if (!finished && (panel.lagging || !std::exchange(asked, true))) return false;
  asked = false;
  host_learns(clock);
  return true;
}

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
  bool asked = false;
};

inline void protect(const c10::DataPtr& data, int stream);  // in memory.h

// Torch reaches devices, streams and events through this. With it, autograd starts its threads.
struct Driver final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  using Index = c10::DeviceIndex;

  static Stream stream(Device device, int id) {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, index_of(device)), id);
  }
  static Event& event(void* handle) { return *static_cast<Event*>(handle); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  Index deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(current_device, index_of(device)));
  }

  Stream getStream(Device d) const override { return stream(d, current_ids[index_of(d)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<int> made;  // torch too deals them out of a pool, in turn
    return stream(device, 1 + made++ % (STREAMS_EACH - 1));
  }
  Stream exchangeStream(Stream s) const override {
    return stream(s.device(), std::exchange(current_ids[index_of(s.device())], s.id()));
  }
  bool queryStream(const Stream& s) const override {
    static bool asked[STREAMS];
    Lock lock(mutex);
    return poll(now(number_of(s)), asked[number_of(s)]);
  }
  void synchronizeStream(const Stream& s) const override {
    Lock lock(mutex);
    host_waits(now(number_of(s)));
  }
  void synchronizeDevice(const Index index) const override {
    Lock lock(mutex);
    Clock all{};
    int first = index_of(Device(c10::kCUDA, index)) * STREAMS_EACH;
    for (int s = first; s < first + STREAMS_EACH; ++s) all.join(now(s));
    host_waits(all);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& s) const override {
    protect(data, number_of(s));
  }

  void record(void** handle, const Stream& s, const Index, const c10::EventFlag) const override {
    Lock lock(mutex);
    if (!*handle) *handle = new Event;
    event(*handle) = {now(number_of(s)), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* handle, const Index) const noexcept override {
    delete static_cast<Event*>(handle);
  }
  void block(void* handle, const Stream& s) const override {
    Lock lock(mutex);
    if (handle) order_after(number_of(s), event(handle).clock);
  }
  bool queryEvent(void* handle) const override {
    Lock lock(mutex);
    return !handle || poll(event(handle).clock, event(handle).asked);
  }
  void synchronizeEvent(void* handle) const override {
    Lock lock(mutex);
    if (handle) host_waits(event(handle).clock);
  }
  double elapsedTime(void* start, void* end, const Index) const override {
    return std::chrono::duration<double, std::milli>(event(end).time - event(start).time).count();
  }
};

}  // namespace simulated
