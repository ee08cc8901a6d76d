"""Weights that are written outside the optimizer's step, and parameters that nothing steps."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
from support import Calls, assert_same, loss_of, mlp, prepare, relative_error, train, train_plain
from torch import nn
from torch.nn.utils import prune as prune_weights

import halfstep


def pair(frozen=True):
    torch.manual_seed(0)
    student = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)).bfloat16().float()
    teacher = copy.deepcopy(student).requires_grad_(not frozen)
    return Calls(lambda m, x: m.student(x), student=student, teacher=teacher)


def step(run, model):
    run.backward((model(torch.linspace(-1, 2, 32)) * torch.arange(32)).mean())
    run.step()


def through_data(teacher, student, rate):
    for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
        ours.data.mul_(1 - rate).add_(theirs.data, alpha=rate)


def by_assignment(teacher, student, rate):
    for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
        ours.data = ours.data * (1 - rate) + theirs.data * rate


@torch.no_grad()
def by_foreach(teacher, student, rate):
    torch._foreach_mul_(list(teacher.parameters()), 1 - rate)
    torch._foreach_add_(list(teacher.parameters()), list(student.parameters()), alpha=rate)


def by_loading(teacher, student, rate):
    ours, theirs = teacher.state_dict(), student.state_dict()
    teacher.load_state_dict({key: ours[key] * (1 - rate) + theirs[key] * rate for key in ours})


def flat(module):
    return torch.cat([weight.detach().double().flatten() for weight in module.parameters()])


@pytest.mark.parametrize("rate", [4e-3, 1e-4])
@pytest.mark.parametrize("place", ["frozen", "not stepped", "its own run"])
@pytest.mark.parametrize("update", [through_data, by_assignment, by_foreach, by_loading])
@pytest.mark.sampled
def test_a_momentum_teacher_follows_its_student(update, place, rate):
    model = pair(frozen=place != "not stepped")
    optimizer = torch.optim.Adam(model.student.parameters(), 2e-3)
    run = prepare(model.student if place == "its own run" else model, optimizer)
    if place == "its own run":
        prepare(model.teacher)
    start = flat(model.teacher)
    exact = start.clone()
    with pytest.warns(UserWarning, match="kept in fp32 from now on") as told:
        for _ in range(60):
            step(run, model)
            update(model.teacher, model.student, rate)
            exact.lerp_(flat(model.student), rate)
            with torch.no_grad():
                model.teacher(torch.ones(32))
    assert len(told) == 1
    assert {weight.dtype for weight in model.teacher.parameters()} == {torch.float32}
    assert {weight.dtype for weight in model.student.parameters()} == {torch.bfloat16}
    assert relative_error(flat(model.teacher) - start, exact - start) < 0.1


@pytest.mark.filterwarnings("ignore:Something has written")
def test_a_widened_teacher_resumes_bit_for_bit(tmp_path):
    def go_on(run, model, steps):
        for _ in range(steps):
            step(run, model)
            through_data(model.teacher, model.student, 0.01)

    first, second = pair(), pair()
    runs = [prepare(m, torch.optim.Adam(m.student.parameters(), 0.01)) for m in (first, second)]
    go_on(runs[0], first, 8)
    runs[0].save(tmp_path / "run.pt")
    runs[1].load(tmp_path / "run.pt")
    for run, model in zip(runs, (first, second), strict=True):
        go_on(run, model, 3)
    assert_same(runs[1].export(), runs[0].export())


def hard_update(model, count):
    for ours, theirs in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
        ours.data.copy_(theirs if count % 5 == 0 else ours)


@torch.no_grad()
def clamp(model, _):
    for weight in model.student.parameters():
        weight.clamp_(-0.1, 0.1)


@torch.no_grad()
def prune(model, _):
    for each in (model.student, model.teacher):
        each[0].weight.mul_(torch.arange(32) % 3 > 0)


def start_afresh(model, count):
    if count == 3:
        model.teacher[0].reset_parameters()
        model.student[0].reset_parameters()


def load_now_and_then(model, count):
    if count % 4 == 0:
        model.teacher.load_state_dict(model.student.state_dict())


def save_and_log(model, _):
    model.norms = [weight.data.float().norm() for weight in model.parameters()]
    torch.save(model.student.state_dict(), io.BytesIO())


def keep_a_copy(model, _):
    model.copies = [weight.detach().clone() for weight in model.parameters()]


@pytest.mark.parametrize(
    "edit", [hard_update, clamp, prune, start_afresh, load_now_and_then, keep_a_copy, save_and_log]
)
def test_edits_that_lose_nothing_are_silent_and_keep_16_bits(edit, stored):
    model = pair()
    run = prepare(model, torch.optim.Adam(model.student.parameters(), 2e-3), stored)
    for count in range(20):
        step(run, model)
        edit(model, count)
    run.export()
    assert {weight.element_size() for weight in model.parameters()} == {2}


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.detach().mul_(1 - 1e-5),
        lambda weight: weight.data.mul_(1 - 1e-5),
        lambda weight: weight.data.mul_(0.99),
        lambda weight: weight.data.add_(torch.randn_like(weight), alpha=1e-5),
    ],
)
@pytest.mark.parametrize(("when", "every"), [("before", 1), ("after", 1), ("after", 5)])
def test_a_trained_weight_that_is_edited_again_and_again_gets_one_warning(edit, when, every):
    model = mlp()
    run = prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    with pytest.warns(UserWarning, match=r"edits .*weight.*-mixed") as told:
        for count in range(1, 25):
            run.backward(loss_of(model, count))
            for moment in ("before", "step", "after"):
                if moment == "step":
                    run.step()
                elif moment == when and count % every == 0:
                    edit(model[0].weight), edit(model[4].weight)
    assert model[0].weight.data.dtype is torch.bfloat16
    assert len(told) == 1


def test_pruning_snapshots_and_swaps_for_evaluation_are_silent():
    model, other = mlp(), mlp(1).bfloat16()
    prune_weights.l1_unstructured(model[0], "weight", 0.3)
    run = prepare(model, torch.optim.Adam(model.parameters(), 1e-3))
    for count in range(50):
        assert train(run, model, [count])[0].applied
        if count % 2:
            best = [weight.detach().clone() for weight in model.parameters()]
            for weight in model.parameters():
                weight.data.copy_(other[4].weight if weight is model[4].weight else weight * 0.9)
            with torch.no_grad():
                loss_of(model)
            for weight, value in zip(model.parameters(), best, strict=True):
                weight.data.copy_(value)


def copy_into(model, values):
    for name, weight in model.named_parameters():
        weight.data.copy_(values[name])


def swapped(put_in, put_back, backup):
    """The masters after a training in which other weights are swapped in at every other step."""
    model, other = mlp(), mlp(1).state_dict()
    run = prepare(model, torch.optim.Adam(model.parameters(), 1e-5))
    for seed in range(0, 10, 2):
        train(run, model, [seed, seed + 1])
        shown = copy.deepcopy(model.state_dict())
        kept = backup(shown, run)
        put_in(model, other)
        put_back(model, kept)
    return run.export()


LOAD = nn.Module.load_state_dict


@pytest.mark.parametrize(
    "how",
    [
        (copy_into, LOAD, lambda shown, run: shown),
        (LOAD, copy_into, lambda shown, run: shown),
        (LOAD, LOAD, lambda shown, run: {k: v.float() * 0.9999 for k, v in shown.items()}),
    ],
)
def test_loads_that_keep_rounding_the_masters_get_one_warning(how):
    with pytest.warns(UserWarning, match=r"keep getting new values.*run\.export") as told:
        swapped(*how)
    assert len(told) == 1


@pytest.mark.parametrize("backup", [lambda shown, run: shown, lambda shown, run: run.export()])
def test_loads_that_restore_the_masters_get_none(backup):
    untouched = swapped(lambda *_: None, lambda *_: None, backup)
    assert_same(swapped(LOAD, LOAD, backup), untouched)


@pytest.mark.parametrize("change", ["parametrize", "replace"])
def test_what_joins_in_16_bits_keeps_its_masters_through_loads_copies_and_detach(change):
    def build():
        model = mlp()
        run = prepare(model, optimizer := torch.optim.AdamW(model.parameters(), 1e-4))
        if change == "parametrize":
            nn.utils.parametrizations.spectral_norm(model[0])
        else:
            model[4] = nn.Linear(16, 4).bfloat16()
            optimizer.add_param_group({"params": model[4].parameters()})
        return run, model

    (run, model), (resumed, _) = build(), build()
    train(run, model, range(3))
    resumed.load_state_dict(run.state_dict())
    expected = {name: run.export()[name] for name, _ in model.named_parameters()}
    assert_same({name: resumed.export()[name] for name in expected}, expected)
    assert_same(dict(copy.deepcopy(model).named_parameters()), expected)
    run.detach()
    assert_same(dict(model.named_parameters()), expected)
    assert model(torch.ones(8)).dtype is torch.float32


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("in_place", [True, False])
def test_an_average_of_16_bit_clones_is_found(in_place, every):
    model = mlp(seed=123 + 2 * every + in_place)  # not a copy of another test's
    run = prepare(model, torch.optim.Adam(model.parameters(), 1e-3))
    average = [weight.detach().clone() for weight in model.parameters()]
    blend = torch.Tensor.lerp_ if in_place else torch.lerp
    with pytest.warns(UserWarning, match=r"clone of '0\.weight'.* run\.average"):
        for seed in range(0, 50, every):
            train(run, model, range(seed, seed + every))
            average = [
                blend(ours, theirs.detach(), 1e-3)
                for ours, theirs in zip(average, model.parameters(), strict=True)
            ]


def test_the_search_for_clones_passes_over_a_view_that_was_made_without_grad():
    model = nn.Linear(8, 8)
    run = prepare(model, torch.optim.RMSprop(model.parameters()))
    with torch.no_grad():
        view = model.weight.T
    for _ in range(17):
        run.backward(model(torch.eye(8)).square().mean())
        assert run.step().applied
    assert view.data_ptr() == model.weight.data_ptr()


@pytest.mark.parametrize("decay", [0.97, 0.0])
def test_a_quick_average_whose_large_values_are_stuck_is_found_but_no_copy(decay):
    torch.manual_seed(int(100 * decay))
    model, x = nn.Linear(64, 64), torch.randn(32, 64)
    run = prepare(model, torch.optim.Adam(model.parameters(), 5e-5))
    average = model.weight.detach().clone()
    with pytest.warns(UserWarning, match="clone of 'weight'") if decay else nullcontext():
        for count in range(170):
            run.backward((model(x) - x).square().mean())
            run.step()
            if decay or count % 7 == 0:
                average.lerp_(model.weight.detach(), 1 - decay)
    assert (relative_error(average, model.weight) > 0.02) == bool(decay)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("arrives_in", [torch.float32, torch.bfloat16])
def test_a_merged_adapter_is_the_one_that_was_trained(arrives_in, safe):
    peft = pytest.importorskip("peft")
    base = mlp().bfloat16().to(arrives_in)
    start = base[0].weight.detach().double()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=2, target_modules=["0"]))
    run = prepare(model, torch.optim.Adam([w for w in model.parameters() if w.requires_grad], 1e-4))
    train(run, model, range(5))
    a, b = (value.double() for key, value in run.export().items() if "lora" in key)
    merged = model.merge_and_unload(safe_merge=safe)
    assert relative_error(merged[0].weight - start, b @ a) < 1e-3
    assert {weight.dtype for weight in merged.parameters()} == {torch.float32}


@pytest.mark.parametrize("dora", [False, True])
def test_unmerging_takes_back_what_merging_has_added(stored, dora):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False, use_dora=dora)
    model = peft.get_peft_model(mlp().bfloat16().float(), config)
    run = prepare(model, torch.optim.SGD(model.parameters(), 1e-3), stored)
    train(run, model, range(2))
    before = run.export()
    for _ in range(10):
        model.merge_adapter()
        model.unmerge_adapter()
    torch.testing.assert_close(run.export(), before, rtol=0, atol=1e-5)


def test_a_copy_of_a_prepared_peft_model_is_a_peft_model():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"]))
    run = prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    copied = copy.deepcopy(model)
    assert type(copied) is type(model)
    assert_same(dict(copied.state_dict()), {k: v.float() for k, v in run.export().items()})


def test_a_merge_by_hand_is_noticed_before_it_is_saved():
    model = mlp().requires_grad_(False)
    prepare(model)
    model[0].weight.data += 1e-3
    with pytest.warns(UserWarning, match=r"'0\.weight'.*run\.detach\(\)"):
        model.state_dict()


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree"])
def test_a_schedule_free_optimizer_evaluates_and_trains_on_like_fp32(name, stored):
    kind = getattr(pytest.importorskip("schedulefree"), name)
    models, signs = [nn.Linear(16, 1, bias=False) for _ in range(2)], torch.randn(9, 16).sign()
    models[1].load_state_dict(models[0].state_dict())
    ours, theirs = (kind(model.parameters(), lr=1e-4) for model in models)
    run = prepare(models[0], ours, stored)
    for stretch in signs.split(3):  # these gradients are exact in 16 bits
        ours.train(), theirs.train()
        for x in stretch:
            run.backward(models[0](x).sum())
            run.step()
            models[1](x).sum().backward()
            theirs.step(), theirs.zero_grad()
        ours.eval(), theirs.eval()
        torch.testing.assert_close(run.export()["weight"], models[1].weight.data, atol=1e-7, rtol=0)
    run.detach()
    assert "eval" not in vars(ours)


def test_an_orthogonal_parametrization_can_be_added_after_prepare(stored):
    model, plain = mlp(), mlp()
    run = prepare(model, torch.optim.SGD(model.parameters(), 0.1), stored)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for each in (model, plain):
        torch.manual_seed(1)
        nn.utils.parametrizations.orthogonal(each[0])
    start = plain[0].weight.detach()
    train(run, model, range(5))
    train_plain(plain, optimizer, range(5))
    assert relative_error(model[0].weight - start, plain[0].weight - start) < 0.05


def test_a_replaced_parameter_is_refused_until_it_is_in_the_optimizer(precision):
    model = mlp()
    run = prepare(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), precision)
    train(run, model, [0])
    model[4] = nn.Linear(16, 4)
    start = model[4].weight.detach().clone()
    run.backward(loss_of(model))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"'4\.weight'.*add_param_group"):
            run.step()
    model.zero_grad()
    optimizer.add_param_group({"params": model[4].parameters()})
    assert train(run, model, [0])[0].applied and not torch.equal(model[4].weight, start)


def test_an_added_parameter_gets_one_warning_when_it_has_a_gradient():
    model = mlp()
    run = prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    model.append(nn.Linear(4, 4).requires_grad_(False))
    train(run, model, [0])
    model[5].requires_grad_()
    with pytest.warns(UserWarning, match=r"'5\.weight'.*no optimizer steps") as told:
        train(run, model, range(3))
    assert len(told) == 1


def test_the_old_rows_of_a_resized_weight_keep_their_masters(stored):
    model = nn.Embedding(4, 3)
    run = prepare(model, torch.optim.SGD(model.parameters(), 0.1), stored)
    before = run.export()["weight"]
    model.weight.data = torch.cat([model.weight.data, model.weight.new_ones(2, 3)])
    assert_same(run.export()["weight"], torch.cat([before, torch.ones(2, 3)]))


def test_an_optimizer_that_the_run_was_not_given_is_found():
    model = mlp()
    run = halfstep.prepare(model, torch.optim.SGD(model[0].parameters(), 0.1))
    train(run, model, [0])  # to leave a part untrained is no fault
    run.detach()
    forgotten = torch.optim.Adam(model[4].parameters())
    run = halfstep.prepare(model, torch.optim.SGD(model[0].parameters(), 0.1))
    with pytest.warns(UserWarning, match=rf"'4\.weight'.*{type(forgotten).__name__}"):
        train(run, model, [0])


def test_the_search_for_averages_passes_over_a_tensor_whose_storage_was_freed():
    model = nn.Linear(64, 64)
    run = halfstep.prepare(model, torch.optim.SGD(model.parameters(), 0.1), precision="bf16")
    freed = model.weight.detach().clone()
    freed.untyped_storage().resize_(0)
    for _ in range(20):
        run.backward(model(torch.ones(1, 64)).sum())
        assert run.step().applied
