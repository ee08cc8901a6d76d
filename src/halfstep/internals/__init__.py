"""Every private or version-dependent PyTorch call, so that a new release breaks one package.

Each name has a test in tests/internals/ that states what it assumes.
"""

# ruff: noqa: F401
from halfstep.internals.checkpoints import (
    COMPILED_CHECKPOINT,
    ReentrantCheckpoint,
    check_checkpoints_show,
    checkpoint_replays,
    checkpointed_by,
    checkpoints_of,
    hooking_saved_tensors,
    is_left_to_checkpoint,
    may_be_in_checkpoint,
    recomputed_by,
    replaying_checkpoint,
)
from halfstep.internals.fakes import disable_dispatch_modes, faking_mode
from halfstep.internals.graphs import (
    AccumulateGrad,
    accumulation_hook_table,
    after_backward,
    argument_of,
    can_hook_saved_tensors,
    creation_order,
    gradient_dtype,
    gradient_hook_table,
    graph_is_retained,
    graph_may_hook,
    in_backward,
    next_creation_order,
    node_types,
    replace_unpack_hook,
    running_node,
    saved_by,
    saved_tensor_hooks,
    slots_of,
    traced_in_backward,
    untransformed_apply,
)
from halfstep.internals.modes import (
    QuickDispatchMode,
    TorchDispatchMode,
    direct_call,
    disable_autocast,
    disable_function_modes,
    has_dispatch_modes,
    schema,
    see_through,
    top_dispatch_mode,
    top_function_mode,
    unfused_attention,
)
from halfstep.internals.modules import (
    ASKED_BY_ORTHOGONAL,
    ASSIGN_FLAG,
    CALL_METHOD,
    CONVERT_METHOD,
    FUSED_CELLS,
    LOAD_METHOD,
    RECURRENT_FUNCTIONS,
    REPLICATE_METHOD,
    SAVE_METHOD,
    BatchNorm,
    NormBase,
    SyncableBatchNorm,
    check_module_methods,
    has_backward_hooks,
    has_forward_hooks,
    is_called_by_parametrization,
    member_tables,
    own_parameters,
    persistent_buffers,
    replace_tensors,
    unset_buffers,
)
from halfstep.internals.processor import cpu_multiplies_in, cpu_suits_our_kernels, openmp_entry
from halfstep.internals.scopes import backward_owner, owning_backward, scoped_value, scoping
from halfstep.internals.storages import (
    are_plain_on_cpu,
    assert_later,
    edit_counter,
    has_own_memory,
    holders_of,
    inner_tensors,
    is_view,
    mark_unwritten,
    sparse_values,
    storage_id,
    swap_contents,
    unset_grad_dtype,
    version,
    view_base,
    views_a_python_tensor,
    was_written,
)
from halfstep.internals.swaps import can_swap_memory, storage_users, swap_memory
from halfstep.internals.tracing import (
    has_compiled,
    inside_compiled,
    is_compiled,
    is_transforming,
    needs_stock_operations,
    never_compiled,
    outside_graphs,
    outside_vmap,
    script_builtins,
    shows_attributes,
    uncompiled,
)
