"""`run.average` against the same formula in fp64."""

import copy
import gc
import io
import itertools
import math
import weakref

import pytest
import torch
from averaging import InFp64, follow, oracle, snapshot
from support import (
    PRECISIONS,
    Calls,
    assert_same,
    dot,
    fails_at,
    gradients,
    loss_of,
    mlp,
    prepare,
    relative_error,
    run_out_of_memory,
    train,
    true_gradients,
    unchanged,
    with_sgd,
)
from torch import nn
from torch.nn.utils import prune

import halfstep
from halfstep.wrappers import Layer, layers_of


def warm_up(step):
    return min(0.9, (1 + step) / (10 + step))


def with_adam(model, precision="bf16", **options):
    return prepare(model, torch.optim.AdamW(model.parameters(), 0.01), precision, **options)


def is_plain(model):
    return not any(layers_of(module, Layer) for module in model.modules())


@pytest.mark.sampled
@pytest.mark.parametrize("state", ["exact", "compact"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_averages_follow_the_masters(precision, state):
    model = nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 4))
    run = with_adam(model, precision, state=state)
    pairs = [(run.average(decay), oracle(run, model, decay)) for decay in (0.8, warm_up)]
    assert_same(snapshot(pairs[0][0]), run.export())
    for seed in range(5):
        train(run, model, [seed])
        for _, exact in pairs:
            exact.follow()
    assert max(exact.error(average) for average, exact in pairs) < 1e-5


@pytest.mark.parametrize(
    ("precision", "state"),
    [("bf16", "exact"), pytest.param("fp16", "compact", marks=pytest.mark.long)],
)
def test_a_slow_average_of_weights_near_one_loses_nothing(precision, state):
    model = dot(size=4096)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0)
    run = prepare(model, optimizer, precision, state=state)
    average, exact = run.average(0.9999), oracle(run, model, 0.9999)
    plain, drift = dot(size=4096).requires_grad_(False), torch.randn(4096)
    for _ in range(700):
        run.backward(model(drift + torch.randn(4096)))
        run.step()
        exact.follow()
        plain.w.lerp_(run.export()["w"].to(plain.w.device), 1e-4)
    assert exact.error(average) < 0.01 < exact.error(plain)


def test_a_skipped_step_moves_nothing_and_is_not_counted():
    model = mlp(norm=True)
    run = with_adam(model, "fp16")
    average, exact = run.average(warm_up), oracle(run, model, warm_up)
    follow(run, model, exact, range(2))
    before = snapshot(average)
    run.backward(loss_of(model) * math.inf)
    assert not run.step().applied
    assert_same(snapshot(average), before)
    follow(run, model, exact, range(2))
    assert exact.error(average) < 1e-5


def test_a_target_network_is_copied_exactly_and_rests_in_between():
    model = mlp(norm=True)
    run = with_adam(model)
    target = run.average(lambda step: float(step % 3 != 0))
    for step in range(5):
        train(run, model, [step])
        if step % 3 == 0:
            expected = run.export()
        assert_same(snapshot(target), expected)
    assert int(target[1].num_batches_tracked) == 4


@pytest.mark.parametrize("memory", [None, "64MiB"])
def test_the_copy_is_a_plain_teacher(memory):
    model = mlp(norm=True, dropout=0.5)
    run = with_adam(model, memory=memory)
    with torch.inference_mode():
        teacher = run.average(0.5)
    train(run, model, range(2))
    plain, x = mlp(norm=True).eval(), torch.randn(6, 8)
    plain.load_state_dict(teacher.state_dict())
    assert is_plain(teacher) and type(teacher) is nn.Sequential and model.training
    assert_same(teacher(x), plain(x).detach())
    with run.autocast():
        assert teacher(x).dtype is torch.bfloat16
    run.backward((model(x) - teacher(x)).square().mean())
    assert not teacher(x).requires_grad and not gradients(teacher)
    assert run.step().applied


def test_each_weight_moves_with_its_own_optimizer():
    models = [mlp(0), mlp(1)]
    optimizers = [torch.optim.AdamW(models[0].parameters(), 0.01)]
    optimizers.append(torch.optim.RMSprop(models[1].parameters(), 0.01))
    run = prepare(models, optimizers)
    averages = run.average(warm_up)
    exact = [InFp64(lambda index=index: run.export()[index], warm_up) for index in range(2)]
    for seed, turn in enumerate([[0], [0], [1], [0, 1], [0]]):
        run.backward(sum(loss_of(model, seed) for model in models))
        run.step(optimizer=optimizers[turn[0]] if len(turn) == 1 else None)
        for index in turn:
            exact[index].follow()
    assert max(map(InFp64.error, exact, averages)) < 1e-5


def test_an_optimizer_with_a_closure_moves_it_once_a_step():
    model = mlp()
    run = prepare(model, torch.optim.LBFGS(model.parameters(), max_iter=3))
    average, exact = run.average(warm_up), oracle(run, model, warm_up)

    def closure():
        run.backward(loss := loss_of(model))
        return loss

    for _ in range(2):
        run.step(closure)
        exact.follow()
    assert exact.error(average) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_ties_layouts_and_unusual_weights(precision):
    def loss(m):
        used = (m.first.weight, m.second.weight, m.conv.weight, m.double_, m.scalar, m.empty)
        return sum(each.float().sin().sum() for each in used) + m.mask[1]

    model = Calls(
        loss,
        first=nn.Linear(4, 4),
        second=nn.Linear(4, 4),
        conv=nn.Conv2d(3, 4, 2),
        normed=nn.utils.spectral_norm(nn.Linear(4, 4)),
        double_=torch.ones(3, dtype=torch.float64),
        scalar=torch.tensor(1.0),
        empty=torch.ones(0),
        mask=torch.tensor([-math.inf, 1.0]),
    )
    model.second.weight = model.first.weight
    model.normed(torch.ones(4))  # leaves a result that torch cannot copy
    run = with_sgd(model, precision)
    average = run.average(0.7)
    finite = [name for name, _ in model.named_parameters() if name != "mask"]
    exact = InFp64(lambda: {k: v for k, v in run.export().items() if k in finite}, 0.7)
    for _ in range(3):
        run.backward(model())
        run.step()
        exact.follow()
        model.conv.to(memory_format=torch.channels_last)
    assert average.first.weight is average.second.weight and exact.error(average) < 1e-5
    assert average.double_.dtype is torch.float64 and average.mask[0] == -math.inf


def with_frozen_base(precision):
    model = mlp()
    model[0].requires_grad_(False)
    return with_adam(model, precision), model


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16", "fp16"])
def test_a_frozen_base_is_shared_until_it_is_trained(precision):
    run, model = with_frozen_base(precision)
    average, exact = run.average(0.8), oracle(run, model, 0.8)
    follow(run, model, exact, range(2))
    assert average[0].weight.data_ptr() == model[0].weight.data_ptr()
    assert run.report().bytes.averages == 4 * (16 * 4 + 4)
    whole, x = copy.deepcopy(average), torch.randn(6, 8)
    assert is_plain(whole) and {weight.dtype for weight in whole.parameters()} == {torch.float32}
    assert ("forward" not in vars(average)) == (precision == "bf16-mixed")
    assert average(x).dtype is torch.float32 and relative_error(average(x), whole(x)) < 0.02
    model.requires_grad_()
    assert not average(x).requires_grad
    follow(run, model, exact, range(3))
    assert exact.error(average) < 1e-5 and "forward" not in vars(average)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_loading_it_never_changes_the_models_frozen_weights(precision):
    run, model = with_frozen_base(precision)
    average, before, other = run.average(0.8), run.export(), mlp(seed=1).state_dict()
    average.load_state_dict(before)
    assert average[0].weight.data_ptr() == model[0].weight.data_ptr()
    average.load_state_dict(other)
    assert_same(run.export(), before)
    assert_same(average.state_dict(), other)
    train(run, model, [0])
    assert average[0].weight.data_ptr() != model[0].weight.data_ptr()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_base_that_is_loaded_into_it_before_the_model_is_shared_again(precision):
    run, model = with_frozen_base(precision)
    average, saved = run.average(0.8), mlp(seed=1).state_dict()
    for each in (average, model):
        each.load_state_dict(saved)
    assert average[0].weight.data_ptr() == model[0].weight.data_ptr()
    exact = oracle(run, model, 0.8)
    follow(run, model, exact, range(2))
    assert exact.error(average) < 1e-4


def test_a_base_that_is_assigned_to_it_is_its_own():
    run, model = with_frozen_base("bf16")
    average, before = run.average(0.8), model[0].weight.clone()
    base = mlp(seed=1)[:1].state_dict()
    average.load_state_dict(base, strict=False, assign=True)
    train(run, model, [0])
    assert torch.equal(model[0].weight, before)
    assert_same(average[:1].state_dict(), base)


def test_loading_it_into_the_model_rounds_nothing_and_gives_no_warning():
    run = with_adam(model := mlp(), "bf16")
    average = run.average(0.8)
    for seed in range(5):
        train(run, model, [seed])
        model.state_dict()
        model.load_state_dict(average.state_dict())
        assert_same(run.export(), average.state_dict())


RENAMES = {
    "a mask": lambda layer: prune.identity(layer, "weight"),
    "a parametrization": nn.utils.parametrizations.spectral_norm,
}


@pytest.mark.parametrize("rename", RENAMES.values(), ids=RENAMES)
def test_a_weight_that_gets_another_meaning_in_the_model_alone_gives_one_warning(rename):
    run = with_adam(model := mlp(), "fp32")
    average = run.average(0.0)
    for layer in (model[0], average[0], model[4]):
        rename(layer)
    with pytest.warns(UserWarning, match=r"parametrization of '4\.weight' since") as told:
        train(run, model, range(2))
    assert len(told) == 1


def test_an_adapter_is_merged_only_into_a_base_of_its_own():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0"]))
    run = with_adam(model)
    average, x = run.average(0.5), torch.randn(6, 8)
    train(run, model, range(3))
    with unchanged(run):
        with pytest.raises(RuntimeError, match="deepcopy"):
            average.merge_and_unload()
        merged = copy.deepcopy(average).merge_and_unload()
    assert relative_error(merged(x), average(x)) < 0.02
    before = run.export()
    run.detach()
    assert_same(average.merge_and_unload().state_dict(), merged.state_dict())
    assert_same(dict(model.state_dict()), dict(before))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_merging_the_models_adapter_leaves_it_alone(precision):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(mlp(), config)
    run = with_adam(model, precision)
    average, x = run.average(0.5), torch.randn(6, 8)
    train(run, model, range(2))
    expected = copy.deepcopy(average)
    model.merge_adapter()
    with pytest.warns(UserWarning, match="saved while an adapter is merged"):
        saved = run.state_dict()
    with pytest.warns(UserWarning, match="loaded while an adapter is merged"):
        run.load_state_dict(saved)
    assert_same(snapshot(copy.deepcopy(average)), snapshot(expected))
    assert relative_error(average(x), expected(x)) < 0.02
    model.unmerge_adapter()
    train(run, model, range(2))
    expected = snapshot(copy.deepcopy(average))
    model.merge_and_unload()
    run.detach()
    assert_same(snapshot(average), expected)


REPLACEMENTS = {
    "compiled": lambda forward: torch.compile(forward, backend="eager"),
    "decorated": lambda forward: torch.autocast("cpu", enabled=False)(forward),
    "closure": lambda forward: lambda x: forward(x),
    "script": lambda forward: eval("lambda x: old(x)", {"old": forward}),
}


@pytest.mark.parametrize("how", REPLACEMENTS)
@pytest.mark.parametrize("is_whole", [True, False])
def test_it_never_computes_with_the_trained_weights(how, is_whole):
    run = with_adam(model := mlp())
    early, x = run.average(1), torch.randn(6, 8)
    expected, module = early(x), model if is_whole else model[0]
    train(run, model, range(2))
    module.forward = REPLACEMENTS[how](module.forward)
    with pytest.raises(TypeError, match="before you replace"):
        run.average(1)
    assert_same(early(x), expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_loop_that_resumes_without_it_is_warned(precision):
    saved = mlp(seed=1).state_dict()
    run = with_adam(model := mlp(), precision)
    run.average(0.999)
    model.load_state_dict(saved)
    with pytest.warns(UserWarning, match="starts from the old"):
        train(run, model, [0])
    run.average(warm_up).load_state_dict(saved)
    with pytest.warns(UserWarning, match="keeps only 10%"):
        train(run, model, [0])
    average = run.average(lambda step: warm_up(step + 1000))  # what the warnings advise
    for each in (model, average):
        each.load_state_dict(saved)
    exact = oracle(run, model, 0.9)
    follow(run, model, exact, range(2))
    assert exact.error(average) < 1e-4


def test_detaching_leaves_a_plain_model_that_rests():
    run, model = with_frozen_base("bf16")
    average = run.average(0.5)
    train(run, model, range(2))
    expected = snapshot(copy.deepcopy(average))
    run.detach()
    train(with_adam(model.requires_grad_()), model, range(2))
    torch.save(average, file := io.BytesIO())
    file.seek(0)
    assert is_plain(average)
    assert_same(snapshot(torch.load(file, weights_only=False)), expected)


def test_an_average_keeps_no_run_alive():
    model = mlp()
    run = with_adam(model)
    average = run.average(0.5)
    train(run, model, range(2))
    references = [weakref.ref(each) for each in (run, model, model[0].weight)]
    del run, model
    gc.collect()
    assert [each() for each in references] == [None] * 3 and average(torch.ones(8)).isfinite().all()


def test_it_is_not_taken_for_a_16_bit_clone():
    run, model = with_frozen_base("bf16")
    average = run.average(0.999)
    train(run, model, range(50))  # any warning is an error
    assert not torch.equal(average[4].weight, run.export()["4.weight"])


@pytest.mark.parametrize("decay", [-0.1, 1.01, math.nan, "0.9", None, True])
def test_a_bad_decay_is_refused(decay):
    run = with_adam(mlp())
    with unchanged(run), pytest.raises((ValueError, TypeError), match=r"decay must .* 0\.999"):
        run.average(decay)


@pytest.mark.parametrize("fault", [lambda: 1.5, lambda: math.nan, lambda: None, lambda: 1 / 0])
def test_a_bad_function_stops_the_step_before_it_changes_anything(fault):
    outcomes = []
    for faults in ([], [fault]):
        model, due = mlp(), []
        run = with_adam(model, "fp16")
        run.average(0.5)
        run.average(lambda step, due=due: due.pop()() if due else 0.9)
        train(run, model, range(2))
        run.backward(loss_of(model))
        due += faults
        if faults:
            with unchanged(run), pytest.raises((ValueError, TypeError), match=r"step 2.* 0 to 1"):
                run.step()
        run.step()
        outcomes.append(run.state_dict())
    assert_same(*outcomes)


CHANGES = {
    "cast to 16 bits": lambda model, average: average.bfloat16(),
    "replaced in the average": lambda model, average: average.load_state_dict(
        snapshot(average), assign=True
    ),
    "added, removed or resized": lambda model, average: model.append(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_that_cannot_be_followed_is_refused(words):
    model = mlp()
    run = with_adam(model)
    CHANGES[words](model, run.average(0.5))
    before = run.export()
    with pytest.raises(RuntimeError, match=words):
        train(run, model, [0])
    assert_same(run.export(), before)
    run.detach()


def test_what_cannot_be_averaged_is_refused():
    with pytest.raises(RuntimeError, match="no optimizer"):
        halfstep.prepare(mlp()).average(0.5)
    model = mlp()
    model.run = run = with_adam(model)
    before = true_gradients(run, model, loss_of(model))
    with unchanged(run), pytest.raises(TypeError, match="could not copy the model"):
        run.average(0.5)
    assert_same(true_gradients(run, model, loss_of(model)), before)
    with pytest.raises(TypeError, match="sparse, quantised"):
        with_sgd(Calls(None, w=torch.eye(3).to_sparse()), "fp32").average(0.5)


def test_it_follows_a_loop_on_the_scaler_with_muon_beside_adamw():
    model = mlp()
    matrices, others = ([w for w in model.parameters() if w.ndim == n] for n in (2, 1))
    optimizers = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 0.01)]
    run = prepare(model, optimizers, "fp16")
    average, exact, scaler = run.average(warm_up), oracle(run, model, warm_up), run.scaler
    for seed, factor in enumerate([1, math.inf, 1, 1]):
        scaler.scale(loss_of(model, seed) * factor).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        if factor == 1:
            exact.follow()
    assert exact.error(average) < 1e-5


@pytest.mark.long
def test_running_out_of_memory_anywhere_leaves_no_half_made_average():
    for call in itertools.count(1, 7):
        run, model = with_frozen_base("bf16")
        before = run.state_dict()
        if not fails_at(call, lambda run=run: run.average(0.5), run_out_of_memory):
            break
        assert_same(run.state_dict(), before)
        assert train(run, model, [0])[0].applied and not run.report().bytes.averages
    assert call > 100
