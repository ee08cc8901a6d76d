"""A loop on `run.scaler` does as on a `GradScaler`, wherever in a step it is saved and resumed."""

import pytest
import torch
from support import Calls, relative_error
from torch import nn

import halfstep

SMALL, X = 2.0**-14, torch.linspace(-1, 1, 32).view(8, 4)
SETTINGS = {"init_scale": 2.0**14, "growth_interval": 1}


class Job:
    """Two layers with an optimizer each. Without a precision it is stock."""

    def __init__(self, precision, path=None):
        torch.manual_seed(0)
        self.precision, self.path = precision, path
        self.model = Calls(self.forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
        layers = self.model.children()
        self.optimizers = [torch.optim.SGD(each.parameters(), 0.1 / SMALL, 0.5) for each in layers]
        self.start = self.values(self.model.state_dict())
        self.scaler = torch.amp.GradScaler("cpu", **SETTINGS)
        if precision:
            scaler = halfstep.LossScaler(**SETTINGS)
            self.run = halfstep.prepare(
                self.model, self.optimizers, precision=precision, scaler=scaler
            )
            self.scaler = self.run.scaler

    @staticmethod
    def forward(model):
        return (model.first(X) + X @ model.second.weight).square().mean() * SMALL

    @staticmethod
    def values(state):
        return torch.cat([each.flatten() for each in state.values()])

    def backward(self):
        self.scaler.scale(self.model()).backward()

    def resume(self):
        if self.path:
            self.run.save(self.path)
            self.__init__(self.precision, self.path)
            self.run.load(self.path)

    def finish(self, steps=2):
        for optimizer in self.optimizers[:steps]:
            self.scaler.step(optimizer)
        self.scaler.update()
        state = self.run.export() if self.precision else self.model.state_dict()
        return self.values(state) - self.start, self.scaler.get_scale()


def assigned(job):
    weights = [job.model.first.weight, job.model.second.weight]
    grads = torch.autograd.grad(job.scaler.scale(job.model()), weights)
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    job.resume()
    return job.finish()


def filled_after_unscaling(job):
    job.backward()
    job.scaler.unscale_(job.optimizers[1])
    job.resume()
    job.model.second.bias.grad = torch.full_like(job.model.second.bias, SMALL)
    return job.finish()


def one_unscaled(job):
    job.backward()
    job.scaler.unscale_(job.optimizers[0])
    job.resume()
    job.scaler.unscale_(job.optimizers[1])
    nn.utils.clip_grad_norm_(job.model.parameters(), SMALL / 10)
    return job.finish()


def overflow_without_a_step(job):
    job.backward()
    job.model.second.weight.grad.fill_(torch.inf)
    job.scaler.unscale_(job.optimizers[1])
    job.resume()
    return job.finish(steps=1)


def zeroed_and_unused(job):
    job.backward()
    job.finish()
    job.model.zero_grad(set_to_none=False)
    job.model.first.bias.requires_grad_(False)
    job.backward()
    job.resume()
    return job.finish()


def saved_before_zeroing(job, in_place=(True, True)):
    for step in range(5):
        for optimizer, keeps in zip(job.optimizers, in_place, strict=True):
            optimizer.zero_grad(set_to_none=not keeps)
        job.model.first.bias.requires_grad_(step < 2)
        job.model.second.weight.requires_grad_(step != 3)
        job.backward()
        result = job.finish()
        if step:
            job.resume()
    return result


def second_pass_misses(job, layer):
    job.backward()
    job.finish()
    job.model.zero_grad(set_to_none=False)
    job.backward()
    layer.requires_grad_(False)
    job.backward()


def reached_by_an_earlier_pass(job):
    second_pass_misses(job, job.model.first)
    job.resume()
    return job.finish()


def waiting_while_the_scale_moves(job):
    second_pass_misses(job, job.model.second)
    job.finish(steps=1)
    job.optimizers[0].zero_grad()
    job.resume()
    job.model.second.requires_grad_(False)
    job.backward()
    if not job.precision:  # torch leaves it with the old scale
        job.model.second.weight.grad *= 2
    return job.finish()


def zeroed_before_the_update(job):
    job.backward()
    for optimizer in job.optimizers:
        job.scaler.step(optimizer)
    job.model.zero_grad(set_to_none=False)
    job.scaler.update()
    job.resume()
    job.model.first.bias.requires_grad_(False)
    job.backward()
    return job.finish()


def all_unscaled_and_then_zeroed(job):
    job.backward()
    for optimizer in job.optimizers:
        job.scaler.unscale_(optimizer)
    job.resume()
    job.scaler.step(job.optimizers[0])
    job.model.zero_grad(set_to_none=False)
    job.model.second.weight.requires_grad_(False)
    job.backward()
    job.scaler.update()
    job.model.zero_grad(set_to_none=False)
    job.backward()
    return job.finish()


def one_is_set_to_none(job):
    return saved_before_zeroing(job, (False, True))


@pytest.mark.parametrize(
    "loop",
    [
        *(assigned, filled_after_unscaling, one_unscaled, overflow_without_a_step),
        *(zeroed_and_unused, saved_before_zeroing, one_is_set_to_none),
        *(reached_by_an_earlier_pass, waiting_while_the_scale_moves, zeroed_before_the_update),
        all_unscaled_and_then_zeroed,
    ],
)
@pytest.mark.parametrize("precision", ["fp16", "fp16-mixed"])
def test_the_update_and_the_scale_are_stocks(loop, precision, tmp_path):
    (expected, scale), straight = loop(Job(None)), loop(Job(precision))
    resumed = loop(Job(precision, tmp_path / "run.pt"))
    assert relative_error(straight[0], expected) < 0.01 and straight[1] == scale
    assert torch.equal(resumed[0], straight[0]) and resumed[1] == scale


def test_a_load_does_not_get_gradients_without_the_scale_accepted(tmp_path):
    job = Job("fp16", tmp_path / "run.pt")
    job.model().backward()
    job.resume()
    with pytest.raises(RuntimeError, match="lack the loss scale"):
        job.run.step()


def test_saving_before_the_scale_is_updated_gets_a_warning():
    job = Job("fp16")
    job.backward()
    job.scaler.step(job.optimizers[0])
    with pytest.warns(UserWarning, match=r"between scaler\.step\(\) and scaler\.update"):
        job.run.state_dict()
