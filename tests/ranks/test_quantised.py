"""Quantised weights under DDP and FSDP2, against one stock process on the joined batches."""

import itertools

import pytest
import sampling
import torch
import torch.distributed as dist
from integrations.quantised_jobs import assert_learnt_alike, logits_of, stock, train
from integrations.small_models import bits, qlora
from launching import Launch, assert_same_on_all_ranks, cases_in
from support import Calls, prepare, relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.slow
NUMBERS = itertools.count()


def built(storage, **settings):
    """Only the first rank saves the base, and into a new folder, since the others map it."""
    folder = f"base{next(NUMBERS)}"
    first = dist.get_rank() == 0 and qlora(folder, storage, **settings)
    dist.barrier()
    return first or qlora(folder, storage, **settings)


def shard(model, *units):
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*units, model):
        fully_shard(unit, mesh=mesh)
    return model


def sharded(storage, precision, memory=None, **settings):
    model, _ = built(storage, **settings)
    shard(model, *model.model.model.layers)
    optimizer = torch.optim.SGD([w for w in model.parameters() if w.requires_grad], 0.1, 0.9)
    return prepare(model, optimizer, precision, memory=memory), model


def case_ddp(rank):
    settings = [("uint8", "bf16", "min"), ("bfloat16", "fp16", None), ("8-bit", "bf16", None)]
    for ((storage, precision, memory),) in sampling.product(settings):
        model, optimizer = built(storage)
        run = prepare(model, optimizer, precision, memory=memory)
        found = train(run, DistributedDataParallel(model), rows=slice(rank, None, 2))
        assert_learnt_alike(found, stock(*built(storage)))
        assert_same_on_all_ranks(bits(found))


def case_fsdp_learns_and_resumes(rank):
    rows = slice(rank, None, 2)
    settings = [
        *(("uint8", "bf16", "min"), ("bfloat16", "bf16", None), ("float16", "bf16-mixed", "min")),
        *(("float32", "fp16", None), ("bfloat16", "fp16", "min"), ("uint8", "bf16-mixed", None)),
    ]
    for ((storage, precision, memory),) in sampling.product(settings):
        run, model = sharded(storage, precision, memory)
        train(run, model, range(2), rows)
        run.save("whole")
        run.save("adapters", frozen=False)
        found = train(run, model, range(2, 4), rows)
        assert_learnt_alike(found, stock(*built(storage)))
        for folder, (again, its_model) in {
            "whole": sharded(storage, precision),
            "adapters": (run, model),
        }.items():
            again.load(folder)
            assert bits(train(again, its_model, range(2, 4), rows)) == bits(found), storage


def case_fsdp_exports_what_from_pretrained_loads(rank):
    run, model = sharded("uint8", "fp32")
    untrained = logits_of(built("uint8")[0])
    train(run, model, rows=slice(rank, None, 2))
    run.export("exported")
    loaded = AutoModelForCausalLM.from_pretrained("exported", device_map="cpu")
    expected = logits_of(model)
    assert relative_error(logits_of(loaded), expected) < 1e-5
    assert relative_error(untrained, expected) > 1e-2


def case_fsdp_refuses_the_folder_of_another_base(rank):
    for frozen in (True, False):
        run, model = sharded("uint8", "bf16", factor=2.0)  # the same codes, other scales
        train(run, model, range(2))
        run.save("other", frozen=frozen)
        run, _ = sharded("uint8", "bf16")
        before = bits(run.export())
        with pytest.raises(ValueError, match=r"another quantised model.*q_proj.*same weights"):
            run.load("other")
        assert bits(run.export()) == before


def case_fsdp_refuses_what_bitsandbytes_cannot_do(rank):
    with pytest.raises(TypeError, match=r"q_proj.*8-bit layer.*in 4 bits, or use DDP"):
        sharded("8-bit", "bf16")
    model, _ = built("uint8", bias="all")
    for layer in model.modules():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = torch.bfloat16
    shard(model)
    with pytest.raises(ValueError, match=r"bias of .*q_proj.*Freeze it.*=torch\.float32"):
        prepare(model, torch.optim.SGD(model.parameters()), "bf16-mixed")


def case_fsdp_keeps_codes_that_only_one_rank_can_tell_from_floats(rank):
    def build(stored):
        codes = nn.Parameter(stored.clone(), False)
        layer = Calls(lambda m, x: x @ m.codes.view(torch.int8).float().T / 1000, codes=codes)
        model = shard(nn.Sequential(layer, nn.Linear(16, 1)))
        return prepare(model, torch.optim.SGD(model[1].parameters(), 0.1), "bf16"), model

    for dtype in (torch.float32, torch.float16, torch.int32):
        stored = torch.randint(256, (16, 64), dtype=torch.uint8).view(dtype)
        stored[:8] = torch.randn(stored[:8].shape)
        run, model = build(stored)
        run.backward(model(torch.randn(4, 64)).mean())
        assert run.step().applied
        run.save("packed")
        run.load("packed")
        assert bits({"codes": run.export()["0.codes"]}) == bits({"codes": stored})


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    return Launch(__file__, 2, tmp_path_factory.mktemp("quantised"))


@pytest.mark.parametrize("case", cases_in(globals()))
def test_on_two_ranks(case, launch):
    launch.check(case)
