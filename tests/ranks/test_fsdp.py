"""`fully_shard` on two ranks and then on three, where no shard is even and one is empty."""

import gc
import itertools
import os
import pickle
import resource
import shutil
import signal
from pathlib import Path

import pytest
import sampling
import torch
import torch.distributed as dist
from launching import Launch, assert_same_on_all_ranks, cases_in, collectives
from problem import Net, movement, own_loss, sgd, stock_training
from support import PRECISIONS, Calls, assert_same, prepare, relative_error, tolerance
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import halfstep

pytestmark = pytest.mark.slow


def shard(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*getattr(model, "blocks", ()), model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def sharded(precision, mesh=None, **options):
    model = shard(Net(), mesh)
    return prepare(model, sgd(model.parameters()), precision, clip_norm=0.5, **options), model


def train(run, model, steps, calls=1, defer=False):
    norms = []
    for step in steps:
        for call in range(calls):
            model.set_requires_gradient_sync(not defer or call == calls - 1)
            run.backward(own_loss(model, step * calls + call))
        if step == 1:
            run.unscale()
        norms.append(run.step().grad_norm)
    return norms


def assert_matches_one_process(precisions, mesh=None):
    moved, norms = stock_training(steps=3, calls=2)
    settings = sampling.product(precisions, [("exact", None), ("compact", "min")])
    for index, (precision, (state, memory)) in enumerate(settings):
        os.environ["HALFSTEP_ARITHMETIC"] = ("native", "wide")[index // 2 % 2]
        run, model = sharded(precision, mesh=mesh, state=state, memory=memory)
        found = train(run, model, range(3), calls=2, defer=index % 3 == 0)
        limit = max(tolerance(precision) * 3, 0.02 * (state == "compact"))
        assert found == pytest.approx(norms, rel=limit), (precision, state, found, norms)
        assert relative_error(movement(run.export()), moved) < limit, (precision, state)
        assert_same_on_all_ranks(found)
    del os.environ["HALFSTEP_ARITHMETIC"]


def two_match_one_process(rank):
    assert_matches_one_process(PRECISIONS)
    names = ("replicate", "shard")
    assert_matches_one_process(["fp16"], init_device_mesh("cpu", (2, 1), mesh_dim_names=names))


def two_compile_their_blocks(rank):
    run, model = sharded("bf16", memory="min")
    for block in model.blocks:
        block.compile(backend="aot_eager")
    train(run, model, range(2))
    assert relative_error(movement(run.export()), stock_training(steps=2)[0]) < tolerance("bf16")


def two_keep_the_bits_of_inputs_and_of_fp32_sums(rank):
    seen = []
    model = shard(Calls(lambda m, x: seen.append(x) or m.w.sum(), w=torch.ones(4)))
    run = prepare(model, sgd(model.parameters()), "bf16")
    for defer in (False, True):
        for call in range(272):  # a bf16 sum of ones stops at 256
            model.set_requires_gradient_sync(not defer or call == 271)
            run.backward(model(torch.tensor([750.0, 999.0])))
        assert run.step().grad_norm == 2 * 272
    assert seen[0].tolist() == [750, 999]


def two_skip_together_when_one_shard_overflows(rank):
    run, model = sharded("fp16")
    before = run.export()
    run.backward(own_loss(model, 0))
    if rank:
        model.stem.weight.grad.to_local()[0, 0] = torch.inf
    assert (run.step().applied, run.scaler.get_scale()) == (False, 4)
    assert_same(run.export(), before)


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


def two_hold_half_the_state_each(rank):
    def held(wrap, state):
        before, model = live_bytes(), wrap(Net(width=256))
        run = prepare(model, torch.optim.AdamW(model.parameters()), "bf16", state=state)
        run.backward(own_loss(model, 0))
        run.step()
        run.backward(own_loss(model, 1))
        kept.append((run, [weight.grad for weight in model.parameters()]))
        return live_bytes() - before

    kept = []
    for state in ("exact", "compact"):
        share = held(shard, state) / held(lambda model: model, state)
        Path(f"share-{state}-{rank}.txt").write_text(f"{share}\n")
        assert 0.45 < share <= 0.55, share


def two_report_their_own_parts(rank):
    def reports(wrap, state):
        model = wrap(Net(width=128))
        run = prepare(model, torch.optim.AdamW(model.parameters()), "bf16", state=state)
        projected = run.report()
        run.backward(own_loss(model, 0))
        run.step()
        return projected, run.report()

    for state in ("exact", "compact"):
        for part, whole in zip(reports(shard, state), reports(lambda m: m, state), strict=True):
            assert part.state == state
            for side, kind in itertools.product(
                ("bytes", "stock_bytes"), ("weights", "masters", "moments", "gradients")
            ):
                found, expected = (getattr(getattr(each, side), kind) for each in (part, whole))
                assert found == pytest.approx(expected / 2, rel=0.02), (state, side, kind)


def two_add_one_small_collective_and_replay_none(rank):
    def traffic(run, model):
        train(run, model, [0])
        return collectives(lambda: train(run, model, [2]))

    stock = shard(Net())
    own_loss(stock, 0).backward()
    expected = collectives(lambda: own_loss(stock, 0).backward())
    for memory in (None, "min"):
        found = traffic(*sharded("bf16", memory=memory))
        assert found == sorted([("gloo:all_reduce", 3), *expected]), (found, expected)


def resumable(state, seed=0):
    model = shard(Net(seed))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = halfstep.LossScaler(init_scale=8, growth_interval=3)
    return prepare(model, optimizer, "fp16", state=state, scheduler=scheduler, scaler=scaler), model


def two_resume_bit_for_bit(rank):
    for state in ("exact", "compact"):
        run, model = resumable(state)
        for step in (1, 3):
            train(run, model, [step - 1, step])
            run.save(state, extra={"step": step})
        saved = run.export()
        train(run, model, range(4, 8))
        resumed, model = resumable(state, seed=1)
        assert resumed.load(state) == {"step": 3}
        train(resumed, model, range(4, 8))
        assert_same(resumed.export(), later := run.export())
        assert resumed.scaler.state_dict() == run.scaler.state_dict()
        assert len(list(Path(state).iterdir())) == 2
        torch.save((saved, later), f"{state}{rank}.pt")


def with_base(seed=0, state="compact"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(801, 801), nn.Linear(801, 1), nn.Linear(1, 801))
    model.requires_grad_(False)
    torch.manual_seed(seed)
    model.extend([nn.Linear(801, 801), nn.Linear(801, 801)])
    run = prepare(shard(model), torch.optim.AdamW(model[3:].parameters()), "bf16", state=state)
    return run, model


def two_leave_out_a_base_and_export_files(rank):
    from safetensors.torch import load_file

    def step(run, model):
        run.backward(model(torch.ones(2, 801)).square().mean())
        run.step()

    for state in ("exact", "compact"):
        (run, model), (resumed, twin) = with_base(0, state), with_base(1, state)
        step(run, model)
        run.save(folder := Path(f"adapters-{state}"), frozen=False)
        written = [path.stat().st_size for path in folder.glob("*/*.distcp")]
        assert len(written) > 2  # each rank wrote several batches
        assert sum(written) < 801 * 801 * (2 * 12 + 1)
        resumed.load(folder)
        step(run, model)
        step(resumed, twin)
        assert_same(resumed.export(), expected := run.export())
    run.export("whole.safetensors")
    torch.testing.assert_close(load_file("whole.safetensors"), dict(expected), rtol=0, atol=0)
    with pytest.raises(RuntimeError if rank else OSError):
        run.export("whole.safetensors/folder")
    twin[1].weight.data.to_local().add_(1)  # only the first rank has a part of it
    with pytest.raises(ValueError, match=r"'1\.weight' is the first"):
        resumed.load(folder)


SAMPLE = Path(__file__).parent / "data" / "version_1"


def sample_run(steps):
    torch.manual_seed(0)
    model = shard(nn.Linear(4, 3))
    run = prepare(model, torch.optim.AdamW(model.parameters()), "bf16")
    for _ in range(steps):
        run.backward(model(torch.ones(2, 4)).sum())
        run.step()
    return run, model


def two_open_a_folder_of_format_version_1(rank):
    (loaded, model), (expected, _) = sample_run(0), sample_run(3)
    assert loaded.load(SAMPLE) == {"steps": 2}
    loaded.backward(model(torch.ones(2, 4)).sum())
    loaded.step()
    assert relative_error(loaded.export(), expected.export()) < 1e-6


def sample_with_base(weight):
    model = nn.Linear(4, 3)
    nn.init.constant_(model.weight, weight)
    nn.init.constant_(model.bias.requires_grad_(False), 0.5)
    return prepare(shard(model), torch.optim.AdamW([model.weight]), "bf16")


def two_open_a_folder_of_format_version_2(rank):
    """It holds `sample_with_base(0.3)`, saved with `frozen=False`. Never write it again."""
    run = sample_with_base(1)
    run.load(SAMPLE.with_name("version_2"))
    assert_same(run.export(), sample_with_base(0.3).export())


def two_run_no_code_from_a_folder(rank):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    copy = Path(shutil.copytree(SAMPLE, f"trapped{rank}"))
    next(copy.glob("*/.metadata")).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="would run code"):
        sample_run(0)[0].load(copy)
    assert not Path("sprung").exists()


def two_tell_damage_from_a_full_disk(rank):
    run, _ = sample_run(2)
    run.save("good")
    saved = run.export()
    weights = saved["weight"][2].numpy().tobytes()
    faults = {"__1_0.distcp": weights, ".metadata": b"__1_0"}
    for name, target in faults.items():
        if rank == 0:
            (path,) = Path(shutil.copytree("good", f"bad{name}")).glob(f"*/{name}")
            content = bytearray(path.read_bytes())
            content[content.index(target) + 2] ^= 1
            path.write_bytes(content)
        dist.barrier()
        with pytest.raises(ValueError, match="damaged"):
            run.load(f"bad{name}")
    large = shard(nn.Linear(512, 512))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if rank else limits[0], limits[1]))
    try:
        with pytest.raises(OSError, match="Free some space"):
            prepare(large, sgd(large.parameters())).save("good")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run.load("good")
    assert_same(run.export(), saved)


def two_store_a_unit_in_one_dtype_and_say_so(rank):
    def build():
        return Calls(
            lambda m, x: m.layer(x).sum() * m.log_scale,
            layer=nn.Linear(4, 4),
            log_scale=torch.ones(2),
        )

    model = shard(build())
    with pytest.warns(UserWarning, match="'log_scale'.*-mixed") as told:
        run = prepare(model, sgd(model.parameters()), "bf16")
    run.backward(model(torch.ones(4)).sum())
    assert run.step().applied and len(told) == 1 and model.log_scale.dtype is torch.bfloat16

    model = build()
    shard(model.layer)
    run = prepare(shard(model), sgd(model.parameters()), "bf16")
    run.backward(model(torch.ones(4)).sum())
    assert run.step().applied and model.log_scale.dtype is torch.float32


def two_refuse_wrong_set_ups(rank):
    def refused(kind, words, model, make=sgd, **options):
        with pytest.raises(kind, match=words):
            prepare(model, make(model.parameters()), **options)
        assert {weight.dtype for weight in model.parameters()} == {torch.float32}

    refused(ValueError, "precision=", shard(Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)))
    refused(TypeError, "use Adam", shard(Net()), torch.optim.Adafactor)
    mixed = halfstep.Policy("bf16", "bf16", modules={nn.LayerNorm: "fp32"})
    refused(ValueError, "one FSDP unit", shard(Net()), precision=mixed)
    refused(ValueError, "one at a time", shard(halfstep.recompute(Net())))
    model = Net()
    run = prepare(model, sgd(model.parameters()), "bf16")
    with pytest.raises(RuntimeError, match="before the first forward"):
        run.backward(own_loss(shard(model), 0))
    run, model = sharded("bf16")
    with pytest.raises(RuntimeError, match=r"run\.save\(folder\)"):
        run.state_dict()
    with pytest.raises(RuntimeError, match="FSDP has sharded"):
        run.average(0.9)
    with pytest.raises(TypeError if rank else RuntimeError, match=r"saved|Another rank"):
        run.save("refused", extra=object() if rank else None)
    assert not Path("refused/index.pt").exists()


def two_lose_a_rank_while_saving(rank):
    """The last case: it ends the launch."""
    run, model = resumable("exact")
    train(run, model, [9])
    if rank:
        from torch.distributed.checkpoint import filesystem

        def die(*_, **__):
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

        filesystem._write_item = die  # its file of shards is open by then
    run.save("exact")


def three_match_one_process(rank):
    assert_matches_one_process(["fp32", "bf16"])


def three_resume_what_two_saved_before_one_was_killed(rank):
    assert Path("killed").exists()
    for state in ("exact", "compact"):
        saved, later = torch.load(f"{state}0.pt")
        run, model = resumable(state, seed=1)
        assert run.load(state) == {"step": 3}
        assert relative_error(run.export(), saved) <= (0 if state == "exact" else 1e-5)
        train(run, model, range(4, 8))
        assert relative_error(movement(run.export()), movement(later)) < 0.03
        run.save(f"{state}-of-three")


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    return {
        "two": Launch(__file__, 2, folder, "two_"),
        "three": Launch(__file__, 3, folder, "three_"),
    }


@pytest.mark.parametrize("case", cases_in(globals(), "two_")[:-1] + cases_in(globals(), "three_"))
def test_sharded(case, launches):
    launches[case.partition("_")[0]].check(case)
