"""What `internals/modules.py` assumes about `nn.Module` and torch's layers."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import orthogonal

from halfstep import internals


def spy(owner, name):
    calls, method = [], getattr(owner, name)
    vars(owner)[name] = lambda *args, **kwargs: calls.append(args) or method(*args, **kwargs)
    return calls


@pytest.mark.parametrize(
    ("name", "use"),
    [
        (internals.CALL_METHOD, lambda model: model(torch.ones(2))),
        (internals.SAVE_METHOD, lambda model: model.state_dict()),
        (internals.LOAD_METHOD, lambda model: model.load_state_dict(model.state_dict())),
        (internals.CONVERT_METHOD, lambda model: model.to(torch.float64)),
        (internals.CONVERT_METHOD, lambda model: model.half()),
    ],
)
def test_an_instance_attribute_replaces_a_private_method(name, use):
    model = nn.Sequential(nn.Linear(2, 2))
    calls = spy(model[0], name)
    use(model)
    assert len(calls) == 1
    internals.check_module_methods()


def test_forward_hooks_run_inside_the_private_call():
    layer, inside = nn.Identity(), []
    calls = spy(layer, internals.CALL_METHOD)
    layer.register_forward_pre_hook(lambda *_: inside.append(len(calls)))
    layer(None)
    assert inside == [1]


@pytest.mark.parametrize("assign", [True, False])
def test_a_flag_in_the_metadata_decides_whether_loading_assigns(assign):
    layer = nn.Linear(2, 2)
    weight, state = layer.weight, nn.Linear(2, 2).state_dict()
    metadata = {internals.ASSIGN_FLAG: assign}
    getattr(layer, internals.LOAD_METHOD)(state, "", metadata, True, [], [], [])
    assert (layer.weight is not weight) is assign
    assert torch.equal(layer.weight, state["weight"])


def test_data_parallel_asks_each_instance_for_its_replica_and_gets_its_attributes():
    layer = nn.Identity()
    layer.mark = object()
    assert getattr(layer, internals.REPLICATE_METHOD)().mark is layer.mark
    assert internals.REPLICATE_METHOD in nn.parallel.replicate.__code__.co_names  # it needs GPUs


def test_orthogonal_asks_its_weight_a_question_before_it_computes():
    layer, callers = nn.Linear(2, 2, dtype=torch.bfloat16), []
    weight = layer.weight

    def answer():
        callers.append(internals.is_called_by_parametrization())
        weight.data = weight.data.float()  # the factorisation has no 16-bit kernel
        return False

    vars(weight)[internals.ASKED_BY_ORTHOGONAL] = answer
    orthogonal(layer)
    answer()
    assert callers[0] and not callers[-1]


def test_every_layer_with_running_statistics_has_one_base():
    layers = {n: c for n, c in vars(nn).items() if isinstance(c, type) and "Norm" in n}
    batch = {name for name in layers if "Batch" in name and "Lazy" not in name}
    running = {name for name in layers if "Batch" in name or "Instance" in name}
    assert {n for n, c in layers.items() if issubclass(c, internals.NormBase)} == running
    assert all(issubclass(layers[name], internals.BatchNorm) for name in batch)
    assert not issubclass(nn.InstanceNorm1d, internals.BatchNorm)


def test_torchs_synchronised_forward_serves_a_class_that_is_not_its_own():
    ours, stock, x = internals.SyncableBatchNorm(2), nn.BatchNorm1d(2), torch.randn(5, 2)
    ours.process_group = None
    assert torch.equal(nn.SyncBatchNorm.forward(ours, x), stock(x))
    assert torch.equal(ours.running_var, stock.running_var)


@pytest.mark.parametrize(("kind", "state", "parts"), [("lstm", "cx", 2), ("gru", "hx", 1)])
def test_a_fused_cell_takes_products_a_state_and_biases(kind, state, parts):
    schema = internals.FUSED_CELLS[kind]._schema
    expected = ["input_gates", "hidden_gates", state, "input_bias", "hidden_bias"]
    assert [each.name for each in schema.arguments] == expected
    assert len(schema.returns) == parts + 1


@pytest.mark.parametrize(("name", "kind"), [("lstm", nn.LSTM), ("gru_cell", nn.GRUCell)])
def test_recurrent_layers_look_their_function_up_at_each_call(name, kind):
    layer = kind(2, 2)
    calls = spy(internals.RECURRENT_FUNCTIONS, name)
    try:
        layer(torch.ones(3, 2))
    finally:
        del vars(internals.RECURRENT_FUNCTIONS)[name]
    assert len(calls) == 1


def test_a_modules_tables_are_live_and_keep_every_name():
    layer = nn.Linear(2, 2, bias=False)
    parameters, children = internals.member_tables(layer)
    layer.tied, layer.child = layer.weight, nn.BatchNorm1d(2, affine=False)
    layer.kept, layer.passing = nn.Buffer(torch.ones(1)), nn.Buffer(torch.ones(1), persistent=False)
    layer.register_buffer("absent", None)
    assert (list(parameters), list(children)) == (["weight", "bias", "tied"], ["child"])
    found = [*internals.own_parameters(layer), *internals.persistent_buffers(layer)]
    assert found == [name for name in layer.state_dict() if "." not in name]
    layer.register_buffer("cache", None, persistent=False)
    assert internals.unset_buffers(layer) == ["absent"]


def test_a_module_computes_with_whatever_tables_it_has():
    norm = nn.BatchNorm1d(2)
    before = dict(vars(norm))
    internals.replace_tensors(norm, lambda tensor: tensor.detach().clone())
    norm(torch.randn(3, 2)).sum()
    assert norm.num_batches_tracked == 1 and not norm.weight.requires_grad
    vars(norm).update(before)
    assert norm.num_batches_tracked == 0 and norm.weight.requires_grad


def test_every_kind_of_hook_on_a_call_is_in_a_table_that_we_read():
    ways = [name for name in dir(nn.Module) if name.startswith("register_") and "hook" in name]
    ways = [name for name in ways if "state_dict" not in name]
    assert ways
    for name in ways:
        layer = nn.Identity()
        getattr(layer, name)(print)
        found = internals.has_forward_hooks(layer), internals.has_backward_hooks(layer)
        assert found == ("forward" in name, "forward" not in name), name
