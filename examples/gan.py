"""A GAN in fp16 that learns a ring of points, with a gradient penalty and a moving average.

Run it as: python examples/gan.py OUTPUT_FILE
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import halfstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="a file for the weights of the averaged generator")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--precision", default="fp16")
args = parser.parse_args()


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs)
    )


def prepare(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, betas=(0.5, 0.99))
    return halfstep.prepare(model, optimizer, precision=args.precision)


torch.manual_seed(0)
generator, critic = network(2, 2), network(2, 1)
generator_run, critic_run = prepare(generator), prepare(critic)
average = generator_run.average(0.98)  # an fp32 copy that follows each applied step

for step in range(1, args.steps + 1):
    real = (2 * F.normalize(torch.randn(128, 2))).requires_grad_()  # a ring of radius 2
    fake = generator(torch.randn(128, 2))

    # The penalty has a backward pass of its own, which needs scaling too, lest it underflow.
    scores, scaler = critic(real), critic_run.scaler
    (slope,) = torch.autograd.grad(scaler.scale(scores.mean()), real, create_graph=True)
    penalty = (slope * len(real) / scaler.get_scale()).square().sum(dim=1).mean()
    critic_loss = F.softplus(-scores).mean() + F.softplus(critic(fake.detach())).mean()
    critic_run.backward(critic_loss + 0.05 * penalty)
    critic_run.step()

    # The critic needs no freezing: the gradients that this sends to it are discarded.
    generator_run.backward(F.softplus(-critic(fake)).mean())
    generator_run.step()

    if step % 100 == 0:
        radii = average(torch.randn(1000, 2)).norm(dim=1)
        print(f"step {step}  penalty {penalty:.4f}  radius {radii.mean():.2f} +- {radii.std():.2f}")

torch.save(average.state_dict(), args.output)
