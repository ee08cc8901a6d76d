"""A model that moves after `prepare` learns what one that stayed does."""

import pytest
import torch
import torch.distributed as dist
from support import Calls, prepare, relative_error

from halfstep.ranks.agreement import Ranks

pytestmark = pytest.mark.two_gpus


def product(model, x):
    parts = (model.first.w, model.second.w)
    return sum((w * x.to(w.device)).sum().cpu() for w in parts)


@pytest.mark.parametrize(
    ("precision", "kind", "state"),
    [
        ("fp16", torch.optim.AdamW, "exact"),
        ("bf16", torch.optim.AdamW, "compact"),
        ("bf16", torch.optim.RMSprop, "exact"),
        ("fp16-mixed", torch.optim.Adagrad, "exact"),  # it makes its state when it is built
    ],
)
def test_masters_moments_and_the_scale_follow(precision, kind, state):
    def trained(moves):
        torch.manual_seed(0)
        first, second = (Calls(None, w=torch.randn(4096)) for _ in range(2))
        model = Calls(product, first=first, second=second)
        optimizer = kind(model.parameters(), lr=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        run = prepare(model, optimizer, precision, state=state, scheduler=scheduler, clip_norm=1)
        start = run.export()
        for index in range(10):  # two batches a step, so that some moves fall between them
            if index in moves:
                model.get_submodule(moves[index][0]).to(moves[index][1])
            run.backward(model(torch.randn(4096)))
            assert index % 2 == 0 or run.step().applied
        run.detach()
        return {key: value.cpu() - start[key] for key, value in model.state_dict().items()}

    moves = {0: ("", "cuda"), 2: ("second", "cuda:1"), 5: ("first", "cpu"), 8: ("", "cuda:1")}
    assert relative_error(trained(moves), trained({})) < 1e-4


def test_ranks_send_objects_from_the_models_device(monkeypatch):
    """NCCL would otherwise use the current one, which is the same on all ranks unless it is set."""
    seen = []

    def broadcast(box, device=None, **_):
        seen.append((device, torch.cuda.current_device()))

    monkeypatch.setattr(dist, "broadcast_object_list", broadcast)
    ranks = Ranks()
    ranks.enlist([], torch.device("cuda:1"), ())
    assert ranks.share("value", None) == "value"
    assert seen == [(torch.device("cuda:1"), 1)] and torch.cuda.current_device() == 0
