// A launch runs the CPU's kernel on CPU tensors that share the memory of the device's.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "generators.h"
#include "memory.h"

namespace simulated {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;
using Stack = torch::jit::Stack;

// A kernel is out of sight of autograd, autocast and Python's modes, whenever it comes to run.
struct Hidden : c10::impl::ForceDispatchKeyGuard {
  Hidden()
      : ForceDispatchKeyGuard(DispatchKeySet(DispatchKey::BackendSelect),
                              c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                  c10::autocast_dispatch_keyset) {}
};

inline Tensor view_like(const Tensor& model, c10::Storage storage, DispatchKey key) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(key),
                                                         model.dtype());
  auto* impl = view.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  impl->_set_conj(model.is_conj());
  impl->_set_neg(model.is_neg());
  return view;
}

inline c10::Storage borrowed(const c10::Storage& storage) {  // owns nothing
  c10::DataPtr data(const_cast<void*>(storage.data()), c10::kCPU);
  return {{}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true};
}

inline Tensor host_view(const Tensor& tensor) {
  return view_like(tensor, borrowed(tensor.storage()), DispatchKey::CPU);
}

inline void check_dtype(at::ScalarType dtype) {
  bool wide = dtype == at::kDouble || dtype == at::kComplexDouble;
  TORCH_CHECK_TYPE(!(wide && panel.without_fp64), "The simulated device does not support float64.");
}

inline void spoil(const Tensor& on_host) {
  if (!on_host.defined() || !on_host.numel()) return;
  Tensor garbage = at::detail::empty_cpu(on_host.sizes(), on_host.scalar_type());
  fill_with_garbage(garbage.data_ptr(), garbage.nbytes());
  on_host.copy_(on_host.scalar_type() == at::kBool ? on_host.logical_not() : garbage);
}

// Replaces each tensor in a value, which may be a list.
inline void map_tensors(IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList changed(value.toList().elementType());
    for (IValue item : value.toListRef()) {
      map_tensors(item, change);
      changed.push_back(std::move(item));
    }
    value = std::move(changed);
  }
}

inline std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values)
    for (const IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef<IValue>(value))
      if (item.isTensor() && item.toTensor().defined()) found.push_back(item.toTensor());
  return found;
}

// Where CUDA's kernel differs from the CPU's. See operators.h.
struct Habits {
  bool (*waits)(const Stack&) = nullptr;
  void (*run)(const OperatorHandle&, Stack&) = nullptr;
  bool takes_host_indices = false;
};

// What a task needs of a call. It keeps no tensor of the caller's alive, just as a GPU does not.
struct Kernel {
  OperatorHandle op;
  Habits habits;
  Stack values;
  std::vector<Use> uses;
  std::vector<Tensor> written;

  void run(bool raced) {
    Hidden hidden;
    habits.run ? habits.run(op, values) : op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &values);
    if (!raced) return;
    for (const Tensor& each : written) spoil(each);
    for (const Tensor& each : tensors_in(values)) spoil(each);
  }
};

class Launch {
 public:
  Launch(const OperatorHandle& op, const Habits& habits, Stack arguments)
      : arguments(std::move(arguments)), kernel{op, habits, this->arguments} {
    const auto& formals = op.schema().arguments();
    find_device();
    for (size_t i = 0; i < formals.size(); ++i) {
      IValue& value = kernel.values[i];
      bool writes = formals[i].alias_info() && formals[i].alias_info()->isWrite();
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      else if (formals[i].name() == "generator") value = generator_for(value);
      else map_tensors(value, [&](const Tensor& t) { return lend(t, writes, formals[i].name()); });
    }
  }

  Stack results() {
    bool waits = kernel.habits.waits && kernel.habits.waits(arguments);
    {
      Lock lock(mutex);
      if (waits || copies_indices) host_waits(now(stream));
      // `item()` is a wait and nothing more.
      if (!inside_kernel) panel.launches += kernel.op.schema().name() != "aten::_local_scalar_dense";
    }
    // A kernel with a `run` of its own need not give the shapes that the meta kernel does.
    if (!is_default(stream) && !waits && !inside_kernel && !kernel.habits.run)
      if (auto blank = blank_results()) return later(*blank);
    return at_once();
  }

 private:
  Stack arguments;
  Kernel kernel;
  int device = -1, stream = 0;
  bool copies_indices = false;
  std::vector<std::pair<Tensor, Tensor>> lent;  // on the device, and on the host

  void find_device() {
    for (const IValue& value : arguments)
      if (value.isDevice() && value.toDevice().is_cuda()) device = index_of(value.toDevice());
    for (const Tensor& tensor : tensors_in(arguments))
      if (device < 0 && tensor.is_cuda()) device = tensor.get_device();
    if (device < 0) device = current_device;
    stream = current_stream(device);
  }

  at::Generator generator_for(const IValue& given) {
    at::Generator chosen = given.isNone() ? default_generator(device) : given.toGenerator();
    TORCH_CHECK(chosen.device().is_cuda(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    return chosen.get<Generator>()->for_one_kernel();
  }

  Tensor lend(const Tensor& tensor, bool writes, const std::string& name) {
    bool index = kernel.habits.takes_host_indices && name == "indices";
    if (tensor.is_cpu() && !writes && (index || !tensor.dim())) {
      copies_indices |= tensor.dim() > 0;
      if (is_default(stream)) return tensor;
      Hidden hidden;
      Tensor copy = host_view(tensor).clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      return copy;
    }
    TORCH_CHECK(tensor.is_cuda() && tensor.get_device() == device,
                "Expected all tensors to be on the same device, but found at least two devices, "
                "cuda:", device, " and ", tensor.device(), ", in ", kernel.op.schema().name());
    TORCH_CHECK(tensor.storage().data() || !tensor.numel(),
                "The tensor has a non-zero number of elements, but its data is not allocated yet.");
    if (writes) tensor.storage().mutable_data();  // which ends copy-on-write
    kernel.uses.push_back(use_of(tensor, writes));
    Tensor view;
    c10::Storage storage;  // shared, so that the kernel can refuse arguments that overlap
    for (size_t i = lent.size() > 8 ? lent.size() - 8 : 0; i < lent.size(); ++i) {
      if (lent[i].first.is_same(tensor)) view = lent[i].second;
      if (lent[i].first.is_alias_of(tensor)) storage = lent[i].second.storage();
    }
    if (!view.defined()) {
      view = view_like(tensor, storage ? storage : borrowed(tensor.storage()), DispatchKey::CPU);
      lent.emplace_back(tensor, view);
    }
    if (writes) kernel.written.push_back(view);
    return view;
  }

  c10::DataPtr take_memory(const Tensor& made) {
    const c10::Storage& storage = made.storage();
    return adopt(storage.set_data_ptr({nullptr, c10::kCPU}), storage.nbytes(), stream);
  }

  Tensor to_device(Tensor made) {
    for (auto& [original, view] : lent)
      if (view.is_same(made)) return original;
    check_dtype(made.scalar_type());
    // Only memory that the kernel has allocated for this one result can change hands.
    if (made.storage().use_count() > 1 || !made.storage().data_ptr().get_context() ||
        made.storage().nbytes() > made.nbytes()) {
      Hidden hidden;
      made = made.clone();
    }
    c10::Storage storage({}, made.storage().nbytes(), take_memory(made), device_memory, true);
    lent.emplace_back(view_like(made, std::move(storage), DispatchKey::CUDA), made);
    return lent.back().first;
  }

  Stack at_once() {
    Task task;
    bool raced, reuses;
    {
      Lock lock(mutex);
      run_up_to(now(stream));
      task = next_task(stream);
      raced = races(task, kernel.uses);
      reuses = !inherited[stream].empty();
    }
    kernel.run(raced);
    for (auto& [original, view] : lent) {  // an `out=` may have been resized
      if (view.storage().data_ptr().get_context()) {
        original.storage().set_data_ptr_noswap(take_memory(view));
        original.storage().set_nbytes(view.storage().nbytes());
      }
      if (view.sizes() != original.sizes() || view.strides() != original.strides())
        original.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
    }
    for (IValue& value : kernel.values) map_tensors(value, [&](auto& t) { return to_device(t); });
    if (reuses) {  // the results have only now got their blocks
      Lock lock(mutex);
      Hidden hidden;
      for (const Tensor& result : tensors_in(kernel.values))
        if (races(task, {use_of(result, true)})) spoil(host_view(result));
    }
    return std::move(kernel.values);
  }

  // Results of the right shapes that hold garbage. Without a meta kernel there are none.
  std::optional<Stack> blank_results() {
    Stack shapes = arguments;
    std::vector<std::pair<Tensor, Tensor>> metas;
    for (IValue& value : shapes) {
      if (value.isDevice()) value = c10::Device(c10::kMeta);
      if (value.isGenerator()) value = IValue();
      map_tensors(value, [&](const Tensor& t) {
        if (t.is_cpu()) return t;
        metas.emplace_back(t, at::detail::empty_strided_meta(t.sizes(), t.strides(), t.scalar_type()));
        return metas.back().second;
      });
    }
    try {
      Hidden hidden;
      kernel.op.redispatchBoxed(DispatchKeySet(DispatchKey::Meta), &shapes);
    } catch (const std::exception&) {
      return std::nullopt;
    }
    for (auto& [original, meta] : metas)
      if (original.sizes() != meta.sizes()) return std::nullopt;
    for (IValue& value : shapes)
      map_tensors(value, [&](const Tensor& t) -> Tensor {
        for (auto& [original, meta] : metas)
          if (meta.is_same(t)) return original;
        check_dtype(t.scalar_type());
        size_t bytes = t.storage().nbytes();
        return view_like(t, {{}, bytes, allocate(bytes, stream), device_memory, true},
                         DispatchKey::CUDA);
      });
    return shapes;
  }

  Stack later(Stack results) {
    std::vector<Tensor> targets;
    for (const Tensor& result : tensors_in(results)) {
      kernel.uses.push_back(use_of(result, true));
      targets.push_back(host_view(result));
    }
    Lock lock(mutex);
    defer(stream, [kernel = std::move(kernel), targets](const Task& task) mutable {
      kernel.run(races(task, kernel.uses));
      Hidden hidden;
      auto made = tensors_in(kernel.values);
      for (size_t i = 0; i < std::min(made.size(), targets.size()); ++i)
        if (made[i].data_ptr() != targets[i].data_ptr() && targets[i].numel())
          targets[i].copy_(made[i]);
    });
    return results;
  }
};

inline void copy(const Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_meta() || to.is_same(from)) return;
  Hidden hidden;
  to.storage().mutable_data();
  Tensor target = host_view(to), source = host_view(from).expand(to.sizes());
  if (!to.numel()) return;
  TORCH_CHECK(to.storage().data() && from.storage().data(),
              "The tensor has a non-zero number of elements, but its data is not allocated yet.");
  Use writing = use_of(to, true), reading = use_of(from, false);
  int stream = current_stream((from.is_cuda() ? from : to).get_device());
  bool crosses = to.is_cuda() != from.is_cuda();
  bool pinned = crosses && (to.is_cuda() ? reading : writing).block;
  // From pageable memory CUDA takes a copy and returns. To pageable memory it has to wait.
  bool blocks = crosses && !(non_blocking && (pinned || to.is_cuda()));
  if (from.is_cpu() && !pinned && !blocks) source = source.clone();
  int other = to.is_cuda() ? current_stream(to.get_device()) : stream;

  Lock lock(mutex);
  if (blocks) host_waits(now(stream));
  if (!inside_kernel) ++panel.launches;
  if (other != stream) order_after(stream, now(other));
  bool arrives_late = to.is_cpu() && !blocks;
  defer(stream, [=](const Task& task) {
    Hidden hidden;
    if (reading.block) deliver(*reading.block, task.clock);
    Tensor values = source;
    bool raced = races(task, {reading, writing});
    if (raced || arrives_late) values = source.clone();
    if (raced) spoil(values);
    // Kernels that come later in the stream read a mapped block without the host.
    if (!arrives_late || writing.block->mapped) return void(target.copy_(values));
    auto write = [target, values] {
      Hidden hidden;
      target.copy_(values);
    };
    writing.block->arrivals.push_back({task.stream, task.number(), write});
    awaited.push_back(writing.block);
  });
  if (other != stream) order_after(other, now(stream));
  if (blocks && !inside_kernel) host_learns(now(stream));
  // A copy out of pinned memory stays queued, so that it sees what the host writes too early.
  else if (inside_kernel || (is_default(stream) && !(pinned && to.is_cuda()))) run_up_to(now(stream));
}

}  // namespace simulated
