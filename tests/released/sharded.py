"""The compact moments in the trainers' FSDP2 checkpoints. Cases of `test_fsdp_trainers.py`.

All the trainers write and read them with the same code, and Fabric adds the least of its own. Of a
folder, only halfstep's files are kept: the rest is torch's, and its metadata names a path.
"""

import io
import lzma
import shutil
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy
from released import programs as p
from support import assert_same
from torch import nn
from torch.distributed.fsdp import fully_shard

from halfstep.integrations.lightning import FabricPrecision

ONE_FILE, EXPECTED = p.DATA / "fsdp_one_file.pt.xz", p.DATA / "fsdp_expected.pt"


def unpacked():
    """The one file is kept compressed, because a shard is compact only from 4,096 elements."""
    if dist.get_rank() == 0 and not Path("sample.pt").exists():
        Path("sample.pt").write_bytes(lzma.decompress(ONE_FILE.read_bytes()))
    dist.barrier()
    return "sample.pt"


def recorded():
    return torch.load(io.BytesIO(lzma.decompress(ONE_FILE.read_bytes())))


def codes_file(folder, rank):
    return Path(folder, f"halfstep_compact_{rank}.pt")


class Job:
    """A linear layer and its AdamW on two ranks, with compact state or in stock fp32."""

    def __init__(self, in_folder=False, stock=False):
        strategy = ModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]),
            data_parallel_size=2,
            tensor_parallel_size=1,
            save_distributed_checkpoint=in_folder,
        )
        self.plugins = [] if stock else [FabricPrecision("bf16", state="compact")]
        self.fabric = lightning.Fabric(
            accelerator="cpu", devices=2, strategy=strategy, plugins=self.plugins
        )
        self.fabric.launch()
        self.model = self.fabric.setup(p.filled(nn.Linear(64, 128)))
        self.optimizer = self.fabric.setup_optimizers(p.adamw(self.model))

    def train(self, batches):
        for batch in batches:
            self.fabric.backward(p.exact_loss(self.model, batch))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return p.digest(self.plugins[0].run.export().values())

    def save(self, path):
        self.fabric.save(path, {"model": self.model, "optimizer": self.optimizer})
        dist.barrier()

    def load(self, path):
        self.fabric.load(path, {"model": self.model, "optimizer": self.optimizer})
        return self

    def saved(self):
        """All that it holds, as one file has it."""
        dist.barrier()  # the other rank may still be reading the last one
        self.save("saved.pt")
        return torch.load("saved.pt")


def write_samples(rank):
    for path, in_folder in (("one_file.pt", False), ("folder", True)):
        job = Job(in_folder)
        job.train(p.BEFORE)
        job.save(path)
    after = job.train(p.AFTER)
    shutil.copyfile(codes_file("folder", rank), codes_file(p.DATA, rank))
    if rank == 0:
        torch.save(after, EXPECTED)
        ONE_FILE.write_bytes(lzma.compress(Path("one_file.pt").read_bytes()))
    dist.barrier()


def assert_resumes(path, rank):
    job, sample = Job().load(path), recorded()
    found = job.saved()
    assert_same(found["model"], sample["model"])
    assert_same(found["optimizer"]["state"], sample["optimizer"]["state"])
    assert_same(*(each["halfstep_compact"][rank]["codes"] for each in (found, sample)))
    # Another CPU may round a rare value the other way.
    error = (job.train(p.AFTER) - torch.load(EXPECTED)).abs()
    assert (error < 5e-7).float().mean() > 0.9 and error.max() < 2e-3


def case_the_sample_of_one_file_resumes(rank):
    saved = recorded()["halfstep_compact"][rank]
    assert (saved["format"], saved["version"]) == ("halfstep.compact_moments", 1)
    assert "exp_avg_codes" in saved["codes"]["weight"]
    assert_resumes(unpacked(), rank)


def case_the_samples_of_a_folder_resume(rank):
    Job(in_folder=True, stock=True).load(unpacked()).save("sample")
    afresh = Job().load("sample").saved()["halfstep_compact"][rank]["codes"]
    with pytest.raises(AssertionError, match="codes"):  # so only the sample can give these
        assert_same(afresh, recorded()["halfstep_compact"][rank]["codes"])
    shutil.copyfile(codes_file(p.DATA, rank), codes_file("sample", rank))
    assert_resumes("sample", rank)


def case_compact_moments_of_an_unknown_format_are_refused(rank):
    Job(in_folder=True).load(unpacked()).save("unknown")
    for key, value, words in [
        ("version", 2, "newer halfstep, in format version 2.*Upgrade halfstep"),
        ("format", "other", "not halfstep's compact moments.*remove them"),
    ]:
        whole = recorded()
        (own := whole["halfstep_compact"][rank])[key] = value
        torch.save(own, codes_file("unknown", rank))
        for each in whole["halfstep_compact"]:
            each[key] = value
        if rank == 0:
            torch.save(whole, f"unknown-{key}.pt")
        dist.barrier()
        for path in ("unknown", f"unknown-{key}.pt"):
            job = Job()
            with pytest.raises(ValueError, match=words):
                job.load(path)
            assert not job.optimizer.state
