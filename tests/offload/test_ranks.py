"""Two real ranks that share a folder."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from launching import Launch, assert_same_on_all_ranks, cases_in
from offload.jobs import Model, assert_like_resident, from_file, lies_in, loss_of, start
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP


def job(rank, run, model, **wrapping):
    wrapped, norms = DDP(model, **wrapping), []
    for step in range(3):
        for batch in range(1 + step % 2, 0, -1):
            with wrapped.no_sync() if batch > 1 else nullcontext():
                run.backward(loss_of(wrapped, 100 * rank + 10 * step + batch))
        norms.append(float(run.step().grad_norm))
    return norms


def case_every_weight(rank):
    folder = Path("offload").absolute()
    for precision, state, memory in (("bf16", "compact", "min"), ("fp16-mixed", "exact", "1MiB")):
        train = partial(job, rank, gradient_as_bucket_view=state == "exact")
        run, _ = assert_like_resident(folder, train, Model, precision, memory, state=state)
        entries = run._given[1].state.values()
        assert any(lies_in(folder, v) for e in entries for v in e.values() if hasattr(v, "ndim"))
        assert_same_on_all_ranks(run.export())


def case_a_frozen_base(rank):
    base = Path("base.safetensors").absolute()
    if not rank:
        from_file(base)
    dist.barrier()
    for init_sync in (True, False):
        train = partial(job, rank, init_sync=init_sync)
        _, model = assert_like_resident("offload", train, partial(from_file, base))
    assert lies_in(base, model.blocks[0].up.weight)


def case_fsdp_is_refused(rank):
    with pytest.raises(ValueError, match="CPUOffloadPolicy"):
        start(fully_shard(Model()), offload="offload")


@pytest.mark.slow
@pytest.mark.long
def test_on_two_ranks(folder, tmp_path):
    launch = Launch(__file__, 2, tmp_path)
    for case in cases_in(globals()):
        launch.check(case)
