// Gives each of torch's operators a CUDA kernel, and says where that differs from the CPU's.
#pragma once
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "launches.h"

namespace simulated {

inline void on_cpu(const OperatorHandle& op, Stack& values) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &values);
}

inline Stack call(const char* name, Stack values) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(&values);
  return values;
}

inline bool has_mask(const Stack& values) {
  for (const Tensor& index : tensors_in(values[1]))
    if (index.is_cuda() && (index.dtype() == at::kBool || index.dtype() == at::kByte)) return true;
  return false;
}

// `x[mask] = 0` becomes a `masked_fill_`, which need not know how many entries are set.
inline bool puts_by_mask(const Stack& values) {
  const Tensor& value = values[2].toTensor();
  bool fills = tensors_in(values[1]).size() == 1 && value.is_cpu() && !values[3].toBool();
  return has_mask(values) && !fills;
}

inline void softmax(const OperatorHandle& op, Stack& values) {  // from fp16 straight to fp32
  if (values[2].toBool()) values[0] = values[0].toTensor().to(at::kFloat), values[2] = false;
  on_cpu(op, values);
}

inline void softmax_backward(const OperatorHandle& op, Stack& values) {
  auto wanted = values[3].toScalarType();
  values[3] = values[0].toTensor().scalar_type();
  on_cpu(op, values);
  values[0] = values[0].toTensor().to(wanted);
}

inline void norm_of_one_dtype(const OperatorHandle& op, Stack& values) {  // the CPU's take two
  auto tensors = tensors_in(values);
  for (const Tensor& each : tensors)
    TORCH_CHECK(each.dtype() == tensors[0].dtype(), "expected scalar type ",
                tensors[0].scalar_type(), " but found ", each.scalar_type());
  on_cpu(op, values);
}

inline void attention(const OperatorHandle&, Stack& v) {
  v = call("aten::_scaled_dot_product_flash_attention_for_cpu",
           {v[0], v[1], v[2], v[5], v[6], v[3], v[7]});
  for (int unused = 0; unused < 2; ++unused)  // the seed and the offset of dropout
    v.push_back(Tensor(at::detail::empty_cpu({}, at::kLong)).zero_());
}

inline void attention_backward(const OperatorHandle&, Stack& v) {
  v = call("aten::_scaled_dot_product_flash_attention_for_cpu_backward",
           {v[0], v[1], v[2], v[3], v[5], v[6], v[9], v[11], v[4], v[12]});
  v.push_back(Tensor());
}

// The memory-efficient kernel wherever the CPU has a fused one to stand in for it.
inline int64_t choose_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                const std::optional<Tensor>& mask, double dropout, bool causal,
                                std::optional<double> scale, bool grouped) {
  auto math = int64_t(at::SDPBackend::math);
  Stack values{q, k, v, mask, dropout, causal, scale, grouped};
  for (const Tensor& each : tensors_in(values))
    if (each.key_set().has(DispatchKey::Python) || each.is_nested()) return math;
  if (mask && mask->requires_grad()) return math;
  for (IValue& value : values) map_tensors(value, host_view);
  Hidden hidden;
  bool fused = call("aten::_fused_sdp_choice", values)[0].toInt() != math;
  return fused ? int64_t(at::SDPBackend::efficient_attention) : math;
}

inline void product_to_dtype(const OperatorHandle& op, Stack& values) {  // mm(a, b, out_dtype)
  auto dtype = values[2].toScalarType();
  Stack wide{values[0].toTensor().to(at::kFloat), values[1].toTensor().to(at::kFloat)};
  values = {call(op.schema().name().c_str(), wide)[0].toTensor().to(dtype)};
}

// By name, or by name and overload. Each of these is one launch, whatever the CPU makes of it.
inline const std::map<std::string, Habits> HABITS = {
    {"index", {has_mask, nullptr, true}},
    {"_index_put_impl_", {puts_by_mask, nullptr, true}},
    {"repeat_interleave.Tensor", {[](const Stack& values) { return values[1].isNone(); }}},
    {"_softmax.", {nullptr, softmax}},
    {"_log_softmax.", {nullptr, softmax}},
    {"_softmax_backward_data.", {nullptr, softmax_backward}},
    {"_log_softmax_backward_data.", {nullptr, softmax_backward}},
    {"native_layer_norm.", {nullptr, norm_of_one_dtype}},
    {"native_group_norm.", {nullptr, norm_of_one_dtype}},
    {"_scaled_dot_product_efficient_attention.", {nullptr, attention}},
    {"_scaled_dot_product_efficient_attention_backward.", {nullptr, attention_backward}},
    {"mm.dtype", {nullptr, product_to_dtype}},
    {"bmm.dtype", {nullptr, product_to_dtype}},
    {"convolution.", {}},
    {"convolution_backward.", {}},
};

// A `_foreach_` operator is one launch only for lists of one device and dtype.
inline bool is_uniform(const Stack& values) {
  std::optional<c10::Device> device;
  for (const IValue& value : values) {
    if (!value.isTensorList()) continue;
    auto list = tensors_in(value);
    for (const Tensor& each : list) {
      if (!device) device = each.device();
      if (each.device() != device || each.dtype() != list[0].dtype()) return false;
      if (each.layout() != at::kStrided || !each.is_non_overlapping_and_dense()) return false;
    }
  }
  return device && device->is_cuda();
}

struct Launcher final : c10::OperatorKernel {
  Habits habits;
  bool for_each;
  Launcher(Habits habits, bool for_each) : habits(habits), for_each(for_each) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    Stack values = torch::jit::pop(*stack, op.schema().arguments().size());
    if (for_each && !is_uniform(values)) on_cpu(op, values);  // a loop, which comes back here
    else values = Launch(op, habits, std::move(values)).results();
    for (IValue& value : values) stack->push_back(std::move(value));
  }
};

// Views and resizing touch only sizes and storages, so the CPU's code serves as it is.
inline void as_on_cpu(const OperatorHandle& op, Stack* stack) {
  const Tensor& self = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  c10::DeviceGuard guard(self.device());
  on_cpu(op, *stack);
}

inline c10::Device checked(std::optional<at::ScalarType> dtype, std::optional<c10::Device> device) {
  check_dtype(c10::dtype_or_default(dtype));
  return device.value_or(c10::kCUDA);
}

inline Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout>, std::optional<c10::Device> device,
                    std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(checked(dtype, device));
  return at::detail::empty_generic(sizes, device_memory, DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                            std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                            std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(checked(dtype, device));
  return at::detail::empty_strided_generic(sizes, strides, device_memory,
                                           DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

inline Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  copy(to, from, non_blocking);
  return to;
}

inline Tensor& set_empty(Tensor& self) { return self.set_(self.new_empty({0})); }

inline void record_stream(Tensor& self, c10::Stream stream) {
  protect(self.storage().data_ptr(), number_of(stream));
}

inline void register_operators(torch::Library& library) {
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("copy_", TORCH_FN(copy_));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("record_stream", TORCH_FN(record_stream));
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    std::string base = name.name.substr(6), full = base + "." + name.overload_name;
    if (base == "native_dropout" || base.starts_with("_to_sparse")) continue;  // in Python
    if (base.find("_for_cpu") != base.npos) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;

    bool has_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU);
    bool for_each = base.starts_with("_foreach_");
    auto listed = HABITS.find(full);
    if (listed == HABITS.end() && has_kernel) listed = HABITS.find(base);
    if (!has_kernel && !for_each && listed == HABITS.end()) continue;

    const auto& returns = op->schema().returns();
    bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    std::string label = c10::toString(name);
    if (is_view || base == "set_" || base == "resize_" || base == "is_set_to") {
      library.impl(label.c_str(), torch::CppFunction::makeFromBoxedFunction<as_on_cpu>());
      continue;
    }
    Habits habits;
    if (listed != HABITS.end()) habits = listed->second;
    else if (op->hasTag(at::Tag::dynamic_output_shape) || op->hasTag(at::Tag::data_dependent_output))
      habits.waits = [](const Stack&) { return true; };
    library.impl(label.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                    std::make_unique<Launcher>(habits, for_each)));
  }
}

}  // namespace simulated
