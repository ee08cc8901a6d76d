"""DistributedDataParallel on two real ranks, against one stock process on the joined batch."""

import itertools
import os
import runpy
import weakref
from contextlib import nullcontext
from pathlib import Path

import averaging
import pytest
import sampling
import tied
import torch
import torch.distributed as dist
from launching import Launch, assert_same_on_all_ranks, cases_in, collectives, from_all_ranks
from logits import two_ranks
from muon import two_ranks as muon
from problem import Net, joined_loss, movement, own_loss, sgd, stock_training
from support import (
    PRECISIONS,
    Calls,
    assert_same,
    dot,
    gradients,
    prepare,
    relative_error,
    tolerance,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import halfstep
from halfstep.ranks.agreement import Ranks

pytestmark = pytest.mark.slow


def replicated(precision, seed, make=sgd, wrapping=None, **options):
    model = Net(seed)
    run = prepare(model, make(model.parameters()), precision, **options)
    return run, DDP(model, **wrapping or {})


def accumulate(run, model, step, calls, loss=own_loss):
    for call in range(calls):
        with model.no_sync() if call < calls - 1 else nullcontext():
            run.backward(loss(model, step * calls + call))
    return run.step()


def case_every_setting_matches_one_process(rank):
    moved, norms = stock_training(steps=3, calls=3)
    settings = sampling.product(PRECISIONS, ("exact", "compact"), (None, "min", "1GiB"))
    for index, (precision, state, memory) in enumerate(settings):
        os.environ["HALFSTEP_ARITHMETIC"] = ("native", "wide")[index // 3 % 2]
        wrapping = {"gradient_as_bucket_view": bool(index % 2)}
        options = {"state": state, "memory": memory, "clip_norm": 0.5}
        run, model = replicated(precision, rank, wrapping=wrapping, **options)
        found = [accumulate(run, model, step, 3).grad_norm for step in range(3)]
        limit = max(tolerance(precision) * 3, 0.02 * (state == "compact"))
        assert found == pytest.approx(norms, rel=limit), (precision, options)
        assert relative_error(movement(run.export()), moved) < limit, (precision, options)
        assert_same_on_all_ranks((found, run.export()))
    del os.environ["HALFSTEP_ARITHMETIC"]


def case_a_loop_for_grad_scaler_matches_one_process(rank):
    moved, norms = stock_training(steps=3, calls=3)
    for precision, view, in_place in sampling.product(PRECISIONS, (False, True), (False, True)):
        scaler = halfstep.LossScaler(
            init_scale=8 << rank, growth_interval=2, enabled="fp16" in precision
        )
        wrapping = {"gradient_as_bucket_view": view}
        run, model = replicated(precision, rank, wrapping=wrapping, scaler=scaler)
        optimizer, found = run._given[1], []
        for step in range(3):
            for call in range(3):
                model.require_backward_grad_sync = call == 2 or step == 1
                with model.no_sync() if step == 1 and call == 0 else nullcontext():
                    scaler.scale(own_loss(model, 3 * step + call)).backward()
            scaler.unscale_(optimizer)
            found.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=not in_place)
        limit, case = 3 * tolerance(precision), (precision, view, in_place)
        assert found == pytest.approx(norms, rel=limit), case
        assert relative_error(movement(run.export()), moved) < limit, case
        assert_same_on_all_ranks((found, run.export(), scaler.state_dict()))


def case_a_loop_for_grad_scaler_backs_off_on_all_ranks(rank):
    for steps in (True, False):
        model, own = dot(), nn.Parameter(torch.ones(1))
        optimizer = sgd([model.w, own])
        run, wrapped = prepare(model, optimizer, "fp16"), DDP(model)
        loss = wrapped(torch.ones(1)) + own.sum() * (torch.inf if rank else 1)
        run.scaler.scale(loss).backward()
        run.scaler.unscale_(optimizer)
        if steps:
            run.scaler.step(optimizer)
        run.scaler.update()
        assert (run.scaler.get_scale(), model.w, own) == (4, 1, 1)


def case_a_loop_for_grad_scaler_under_fsdp(rank):
    moved, _ = stock_training(steps=3, calls=2)
    for precision in ("bf16", "fp16", "fp16-mixed"):
        model, mesh = Net(), init_device_mesh("cpu", (2,))
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=mesh)
        optimizer = sgd(model.parameters())
        run = prepare(model, optimizer, precision)
        for step in range(3):
            optimizer.zero_grad()
            for call in range(2):
                run.scaler.scale(own_loss(model, 2 * step + call)).backward()
            run.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            run.scaler.step(optimizer)
            run.scaler.update()
        run.save("ordinary")  # with gradients that the loop has yet to zero
        if weights := run.export():
            assert relative_error(movement(weights), moved) < 3 * tolerance(precision), precision


def case_stochastic_rounding_ignores_the_ranks_seeds(rank):
    run, model = replicated("bf16", rank, torch.optim.AdamW, state="compact")
    torch.manual_seed(100 + rank)
    for step in range(10):
        accumulate(run, model, step, 1)
        if step == 4 and rank == 0:
            run.save("compact.pt")  # alone
    assert_same_on_all_ranks((run.export(), run.state_dict()["optimizers"]))
    resumed, model = replicated("bf16", 7 + rank, torch.optim.AdamW, state="compact")
    resumed.load("compact.pt")
    for step in range(5, 10):
        accumulate(resumed, model, step, 1)
    assert_same(resumed.export(), run.export())


def case_weights_that_change_dtype(rank):
    for undone in (False, True):
        run, model = replicated("bf16", rank)
        accumulate(run, model, 0, 1)
        for weight in model.parameters():
            before, weight.data = weight.data, weight.data.float()
            weight.data = before if undone else weight.data
        with pytest.raises(RuntimeError, match="changed dtype under DDP"):
            accumulate(run, model, 1, 1)
    run, model = replicated("bf16", rank)
    for step in range(3):  # the same dtype keeps the hooks
        accumulate(run, model, step, 1)
        for weight in model.parameters():
            weight.data = weight.data.clone()
    assert_same_on_all_ranks(run.export())


def case_a_lost_hook_is_found_under_any_of_several_wrappers(rank):
    for lost in range(4):
        parts = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        run = prepare(parts, sgd(parts.parameters()), "bf16")
        # DDP itself would take the weight for an unused one, and say nothing.
        model = nn.Sequential(*(DDP(part, find_unused_parameters=True) for part in parts))
        accumulate(run, model, 0, 1, lambda model, _: model(torch.ones(4)).sum())
        weight = list(parts.parameters())[lost]
        weight.data = weight.data.float()
        weight.data = weight.data.bfloat16()
        with pytest.raises(RuntimeError, match="changed dtype under DDP"):
            for step in range(2):  # a wrapper has two weights, which take turns
                accumulate(run, model, step, 1, lambda model, _: model(torch.ones(4)).sum())


def case_gloo_is_not_left_to_free_the_last_sum(rank):
    """Its thread would ask for the GIL, which aborts a process that has begun to exit."""
    ranks = Ranks()
    ranks.enlist([dist.group.WORLD], torch.device("cpu"), ())
    total = weakref.ref(ranks.sum(torch.ones(3)))
    for _ in range(10):  # by then its threads have let go
        dist.all_reduce(torch.ones(1))
    assert total().tolist() == [2, 2, 2]


def case_unused_parameters(rank):
    def mine(model, seed):  # block 1 only in the first call, and there only on rank 0
        return own_loss(model, seed, blocks=(0, 1) if seed % 3 == rank == 0 else (0,))

    def joined(model, seed):
        first = joined_loss(model, seed, slice(0, None, 2), blocks=(0,) if seed % 3 else (0, 1))
        return (first + joined_loss(model, seed, slice(1, None, 2), blocks=(0,))) / 2

    moved, _ = stock_training(steps=2, calls=3, loss=joined)
    for precision, memory, view in sampling.product(PRECISIONS, (None, "min"), (False, True)):
        wrapping = {"find_unused_parameters": True, "gradient_as_bucket_view": view}
        run, model = replicated(precision, rank, wrapping=wrapping, memory=memory, clip_norm=0.5)
        for step in range(2):
            accumulate(run, model, step, 3, mine)
        assert relative_error(movement(run.export()), moved) < 3 * tolerance(precision)
        assert_same_on_all_ranks(run.export())


def case_fp32_sums_keep_their_small_terms(rank):
    for syncs, view in itertools.product((False, True), repeat=2):
        model = dot()
        run = prepare(model, sgd(model.parameters()), "bf16")
        wrapped = DDP(model, gradient_as_bucket_view=view)
        for call in range(320):  # a bf16 sum of ones stops at 256
            with nullcontext() if syncs or call == 319 else wrapped.no_sync():
                run.backward(wrapped(torch.ones(1) * 2 * rank))
        assert run.step().grad_norm == 320
    model = Calls(lambda m, x: sum((m.w * x).sum() for _ in range(320)), w=torch.ones(1))
    run = prepare(model, sgd(model.parameters()), "bf16")
    wrapped = DDP(model)
    for _ in range(2):
        run.backward(wrapped(torch.ones(1) * 2 * rank))
        assert run.step().grad_norm == 320


def case_a_parameter_of_its_own_overflows_on_one_rank(rank):
    for ignored in (False, True):
        model, own = dot(), nn.Parameter(torch.ones(1))
        if ignored:
            model.own, model._ddp_params_and_buffers_to_ignore = own, ["own", ".own"]
        scaler = halfstep.LossScaler(init_scale=1024 * (1 + rank))
        run = halfstep.prepare(model, sgd([model.w, own]), precision="fp16", scaler=scaler)
        wrapped, steps = DDP(model), []
        for factor in (torch.inf if rank else 4.0, 12.0 if rank else 4.0):
            run.backward(wrapped(torch.full((1,), 3.0)) + (own.float() * factor).sum())
            steps.append(run.step())
        assert [(s.applied, s.loss_scale) for s in steps] == [(False, 1024), (True, 512)]
        assert steps[1].grad_norm == pytest.approx(13)  # of 3, 4 and 12


def case_a_gradient_spoiled_on_one_rank_skips_on_all(rank):
    run, model = replicated("bf16", rank)
    run.backward(own_loss(model, 0))
    if rank:
        model.module.head.bias.grad.fill_(torch.nan)
    assert not run.step().applied
    assert_same_on_all_ranks(run.export())


def case_a_recomputed_layer_used_twice_on_frozen_inputs(rank):
    for precision in PRECISIONS:
        layer = nn.Linear(1, 1, bias=False)
        nn.init.ones_(layer.weight)
        model = Calls(lambda m, x: m.layer(m.layer(x)).sum(), layer=halfstep.recompute(layer))
        run = prepare(model, sgd(model.parameters()), precision)
        wrapped = DDP(model)
        run.backward(wrapped(torch.full((1, 1), 1.0 + 2 * rank)))
        run.unscale()
        assert layer.weight.grad.item() == 4


def case_parts_wrapped_one_by_one_and_a_foreign_optimizer(rank):
    model = Net(rank)
    run = prepare(model, torch.optim.RMSprop(model.parameters(), lr=1e-3), "bf16")
    parts = nn.Sequential(*map(DDP, (model.stem, *model.blocks, model.head)))
    for step in range(4):
        run.backward(own_loss(parts, step))
        if step % 2:
            run.step()
    assert_same_on_all_ranks(run.export())


def case_compiled_inside_or_around(rank):
    moved, _ = stock_training(steps=2, calls=2)
    for around in (False, True):
        model = Net(rank)
        run = prepare(model, sgd(model.parameters()), "bf16", memory="min", clip_norm=0.5)
        compiled = torch.compile(DDP(model) if around else model, backend="aot_eager")
        wrapped = compiled if around else DDP(compiled)
        accumulate(run, wrapped, 0, 2)
        with torch.compiler.set_stance("fail_on_recompile"):
            accumulate(run, wrapped, 1, 2)
        assert relative_error(movement(run.export()), moved) < tolerance("bf16")
        assert_same_on_all_ranks(run.export())
        torch.compiler.reset()


def case_a_step_adds_one_collective_of_three_numbers(rank):
    run, model = replicated("fp16", rank, clip_norm=1.0)
    for step in range(2):
        accumulate(run, model, step, 2)
    size = sum(weight.numel() for weight in model.parameters())
    found = collectives(lambda: accumulate(run, model, 2, 2))
    assert found == [("gloo:all_reduce", 3), ("gloo:all_reduce", size)]


def case_an_error_on_one_rank_reaches_the_others(rank):
    run, model = replicated("fp16", rank)
    run.backward(own_loss(model, 0))
    if rank:
        model.zero_grad()
    with pytest.raises(RuntimeError, match="no gradients" if rank else "Another rank"):
        run.step()
    assert accumulate(run, model, 1, 1).applied
    assert_same_on_all_ranks((run.export(), run.scaler.state_dict()))

    run, model = replicated("bf16", rank, memory="1KiB" if rank else "1GiB")
    with pytest.raises(RuntimeError, match="budget" if rank else "Another rank"):
        accumulate(run, model, 0, 2)
    assert from_all_ranks(rank) == [0, 1]


def case_an_error_in_one_ranks_update_never_lets_them_drift(rank):
    run, model = replicated("bf16", rank)
    group = run._given[1].param_groups[0]
    rate, group["lr"] = group["lr"], torch.nan if rank else group["lr"]
    with pytest.raises(Exception, match="not finite" if rank else "Another rank"):
        accumulate(run, model, 0, 1)
    group["lr"] = rate
    assert accumulate(run, model, 1, 1).applied
    assert_same_on_all_ranks(run.export())

    def refuse(*_):
        if rank:
            raise MemoryError

    saved, hook = run.state_dict(), run._given[1].register_step_pre_hook(refuse)
    with pytest.raises(MemoryError) if rank else nullcontext():
        accumulate(run, model, 2, 1)
    hook.remove()
    with pytest.raises(RuntimeError, match=r"run\.load" if rank else "Another rank"):
        accumulate(run, model, 3, 1)
    run.load_state_dict(saved)
    assert accumulate(run, model, 2, 1).applied
    assert_same_on_all_ranks(run.export())


def case_sums_that_operations_add_to_are_reduced(rank):
    settings = [("bf16", "exact"), ("bf16", "compact"), ("fp16-mixed", "exact")]
    wrappings = [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}]
    exact = {calls: tied.exact_gradients(range(2 * calls), 104) for calls in (1, 3)}
    with pytest.MonkeyPatch.context() as patch:
        tied.lower_thresholds(patch.setattr)
        patch.setattr("halfstep.ops.sums._TILE_ON_CPU", 2000)
        for index, (setting, wrapping) in enumerate(sampling.product(settings, wrappings)):
            patch.setenv("HALFSTEP_ARITHMETIC", ("native", "wide")[index % 2])
            model = tied.Tied(104)
            if "find_unused_parameters" in wrapping:
                model.unused = nn.Linear(104, 104)
            run = prepare(model, sgd(model.parameters()), setting[0], state=setting[1])
            wrapped = DDP(model, **wrapping)
            for calls, always in ((1, False), (3, False), (3, True)):
                for call in range(calls):
                    with nullcontext() if always or call == calls - 1 else wrapped.no_sync():
                        run.backward(2 * (loss := tied.loss_of(wrapped, 2 * call + rank)))
                    assert call or tied.summed_directly(model, loss) == tied.MATRICES
                run.unscale()
                found = gradients(model)
                for name, expected in exact[calls].items():
                    error = relative_error(found[name], expected)
                    assert error < tolerance(setting[0]), (setting, wrapping, calls, name)
                assert_same_on_all_ranks(found)
                model.zero_grad()


def case_ranks_that_load_one_file_draw_alike_only_if_they_were_seeded_alike(rank):
    for seed in (0, rank):
        run, _ = replicated("bf16", 0)
        torch.manual_seed(seed)
        first = torch.rand(4).tolist()
        if rank == 0:
            run.save("random.pt")
        dist.barrier()
        following = torch.rand(4).tolist()
        torch.manual_seed(seed)
        run.load("random.pt")
        drawn = from_all_ranks(torch.rand(4).tolist())
        assert first not in drawn and (drawn[0] == drawn[1]) == (from_all_ranks(seed)[1] == 0)
        assert drawn[rank] == following or seed


def case_fp64_is_summed_over_a_device_that_lacks_it(rank):
    ranks, values = Ranks(), torch.tensor([1e80, 1e-80, torch.nan, 1 / 3], dtype=torch.float64)
    ranks.enlist([dist.group.WORLD], torch.device("cpu"), ())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(halfstep.devices, "lacks_fp64", lambda _: True)
        assert_same(ranks.sum(values * (1 + rank)), values + values * 2)


def case_wrong_set_ups_are_refused(rank):
    right_form = r"then `model = DistributedDataParallel\(model\)`"
    wrapped = DDP(Net())
    with pytest.raises(TypeError, match=right_form):
        prepare(wrapped, sgd(wrapped.parameters()))
    run = prepare(wrapped.module, sgd(wrapped.parameters()))
    with pytest.raises(RuntimeError, match=right_form):
        run.backward(own_loss(wrapped, 0))
    run, model = replicated("bf16", rank)
    with pytest.raises(RuntimeError, match="same number of steps"), model.join():
        run.backward(own_loss(model, 0))
    dist.barrier()


case_moving_averages = averaging.under_ddp
case_muon = muon.under_ddp
case_muon_is_refused_under_fsdp = muon.under_fsdp
case_deferred_logits = two_ranks.under_ddp
case_deferred_logits_under_fsdp = two_ranks.under_fsdp


def case_apexs_parallel_package(rank):
    """The last case, since it leaves apex's paths and state in the process."""
    halfstep.compat.install()
    runpy.run_path(str(Path(__file__).parents[1] / "compat/two_ranks.py"))


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(__file__, 2, tmp_path_factory.mktemp("ddp"))


@pytest.mark.parametrize("case", cases_in(globals()))
def test_on_two_ranks(case, launch):
    launch.check(case)
