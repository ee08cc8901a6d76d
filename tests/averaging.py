"""An oracle for `run.average`, and its case that runs on ranks."""

import torch
from support import assert_same, loss_of, mlp, prepare, relative_error, train


class InFp64:
    """The plain formula, on the masters that `read` returns."""

    def __init__(self, read, decay):
        self.read, self.decay, self.steps = read, decay, 0
        self.start = {key: value.cpu().double() for key, value in read().items()}
        self.values = dict(self.start)

    def follow(self):
        decay = self.decay(self.steps) if callable(self.decay) else self.decay
        for key, value in self.read().items():
            self.values[key] = decay * self.values[key] + (1 - decay) * value.cpu().double()
        self.steps += 1

    def error(self, average):
        """As a share of the distance that it has moved."""
        found = average.state_dict()
        moved = {key: found[key].cpu().double() - start for key, start in self.start.items()}
        return relative_error(moved, {k: v - self.start[k] for k, v in self.values.items()})


def oracle(run, model, decay):
    names = [name for name, _ in model.named_parameters()]
    return InFp64(lambda: {k: v for k, v in run.export().items() if k in names}, decay)


def follow(run, model, exact, seeds):
    for seed in seeds:
        if train(run, model, [seed])[0].applied:
            exact.follow()


def snapshot(average):
    return {key: value.cpu().clone() for key, value in average.state_dict().items()}


def under_ddp(rank):
    """The ranks start from other weights, which DDP replaces."""
    from launching import assert_same_on_all_ranks

    model = mlp(seed=rank)
    run = prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    early, own = run.average(0.9), run.average(1)
    for weight in own.parameters():
        weight.data.fill_(3)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    exact = None
    for step in range(4):
        run.backward(loss_of(wrapped, 2 * step + rank))
        exact = exact or oracle(run, model, 0.9)
        run.step()
        exact.follow()
    assert exact.error(early) < 1e-4
    assert_same_on_all_ranks(early.state_dict())
    assert_same(own[0].weight.unique(), torch.tensor([3.0]))
