"""Our tables of operations keep up with what a release of torch adds."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F

from halfstep.memory.program import traits_of
from halfstep.precision import table

LISTED = {
    name
    for row, names in vars(table).items()
    if row.isupper() and not row.startswith("_") and isinstance(names, tuple)
    for name in names
}
# Each is what a listed function calls. Called by itself, it is left to torch's autocast.
BENEATH_A_LISTED_FUNCTION = re.compile(
    r"_.*|(cudnn|mkldnn|native|upsample|reflection|replication)_.*|grid_sampler.*"
    r"|cross_entropy_loss|nll_loss2d|multilabel_margin_loss_forward"
)


@pytest.fixture(scope="module")
def operators():
    """The ATen operators that are registered with the dispatcher, by their full names."""
    found = {}
    for full in torch._C._dispatch_get_all_op_names():
        if match := re.fullmatch(r"aten::(\w+)\.?(\w*)", full):
            found[full] = getattr(getattr(torch.ops.aten, match[1]), match[2] or "default")
    return found


def has_kernel(full, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(full, key)


def test_the_cast_table_has_every_function_that_autocast_casts(operators):
    names = {
        table.name_of(operator.overloadpacket)
        for full, operator in operators.items()
        if has_kernel(full, "AutocastCPU") or has_kernel(full, "AutocastCUDA")
    }
    assert {"mm", "softmax"} <= names
    assert {n for n in names - LISTED if not BENEATH_A_LISTED_FUNCTION.fullmatch(n)} == set()


def test_the_cast_table_has_every_loss_norm_and_attention_function():
    kinds = re.compile(r"loss|entropy|_div|attention|norm|softm|^conv|linear$|distance|embedding")
    names = {name for name in dir(F) if kinds.search(name) and not name.startswith("_")}
    assert names - LISTED == {"multi_head_attention_forward", "upsample_bilinear"}  # seen through


def test_the_cast_table_has_all_of_linalg_fft_and_special():
    spaces = (torch.linalg, torch.fft, torch.special)
    names = {name for space in spaces for name, _ in inspect.getmembers(space, inspect.isbuiltin)}
    exact = {"diagonal", "fftfreq", "rfftfreq", "fftshift", "ifftshift", "round"}
    assert {name for name in names - LISTED if not name.startswith("_")} == exact


def test_the_tape_knows_every_operator_that_draws_from_a_generator(operators):
    drawing = [
        operator
        for full, operator in operators.items()
        if {"generator", "dropout_p"} & {each.name for each in operator._schema.arguments}
        if "backward" not in full and not has_kernel(full, "CompositeImplicitAutograd")
    ]
    assert torch.ops.aten.bernoulli_.float in drawing
    assert [operator for operator in drawing if not traits_of(operator).random] == []


def test_the_tape_knows_every_operator_that_updates_running_statistics(operators):
    only_read = re.compile(r"backward|functional|no_update|no_training")
    updating = {
        operator
        for full, operator in operators.items()
        if "running_mean" in [each.name for each in operator._schema.arguments]
        if not only_read.search(full) and not has_kernel(full, "CompositeImplicitAutograd")
    }
    assert torch.ops.aten.native_batch_norm.default in updating
    written = {operator: [name for _, name in traits_of(operator).writes] for operator in updating}
    assert [operator for operator in updating if "running_mean" not in written[operator]] == []


def test_the_tape_replays_no_operator_that_torch_marks_as_unrepeatable(operators):
    marked = [op for op in operators.values() if torch.Tag.nondeterministic_bitwise in op.tags]
    assert [op for op in marked if traits_of(op).replayable and not traits_of(op).only_on_cpu] == []
