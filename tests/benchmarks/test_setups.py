"""The set-ups that halfstep is compared with do what their names say."""

import importlib
import multiprocessing
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
SMOL = pytest.mark.network("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def start(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    setups, workloads = map(importlib.import_module, ("setups", "workloads"))

    def trainer_and_model(workload, set_up):
        work = workloads.build(workload, small=True)
        return setups.parse(set_up)(work), work.model

    changed = "recompile_limit", "skip_fwd_side_effects_in_bwd_under_checkpoint"
    with torch._dynamo.config.patch({k: getattr(torch._dynamo.config, k) for k in changed}):
        yield trainer_and_model
    torch.compiler.reset()


@pytest.mark.parametrize(
    "workload", ["tiny", pytest.param("llama", marks=[pytest.mark.long, SMOL])]
)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own, which it hides
def test_checkpointed_blocks_are_really_compiled(start, workload):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    trainer, _ = start(workload, "stock:checkpoint,compile")
    with torch.compiler.set_stance(force_backend=backend):
        trainer.forward_and_backward()
    (graph,) = graphs
    assert "tag_activation_checkpoint" in graph.code


@pytest.mark.slow
def test_only_a_budget_is_timed_in_a_process_of_its_own(start):
    step = importlib.import_module("step")
    rounds, before = 2, set(multiprocessing.active_children())
    set_ups = ["stock", "halfstep:memory=min", "halfstep:memory=1GiB"]
    with ThreadPoolExecutor(1) as thread:
        timing = thread.submit(step.time_steps, "tiny", set_ups, rounds)
        children = set()
        while not wait([timing], timeout=0.1).done:
            children |= set(multiprocessing.active_children()) - before
    assert len(children) == 2 and not any(each.is_alive() for each in children)
    first_loss = start("tiny", "stock")[0].forward_and_backward().item()
    for times in timing.result():
        assert len(times.steps) == len(times.updates) == rounds
        assert times.losses[1] < times.losses[0] < first_loss


@pytest.mark.long
@SMOL
@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="an older torch")
def test_the_chunked_loss_is_the_models_own_and_qlora_shrinks_the_blocks(start):
    pytest.importorskip("bitsandbytes")
    losses, gradients, sizes = [], [], []
    for set_up in ("stock", "stock:checkpoint,chunked", "stock:chunked,adam8,nf4"):
        trainer, model = start("lora", set_up)
        losses.append(trainer.forward_and_backward().item())
        gradients.append([p.grad for p in model.parameters() if p.requires_grad])
        sizes.append(sum(p.nbytes for p in model.model.layers.parameters()))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    torch.testing.assert_close(gradients[1], gradients[0], rtol=1e-3, atol=1e-4)
    assert losses[2] == pytest.approx(losses[0], rel=0.05) and sizes[2] < sizes[0] / 4
