"""The peak memory of a step of a small Swin in an apex program, on the CPU.

    halfstep run benchmarks/apex_memory.py O1
    halfstep run --memory min benchmarks/apex_memory.py O1
    halfstep run benchmarks/apex_memory.py fp16-mixed

A precision in place of an opt level trains through `halfstep.prepare(memory="min")`. The peak is
that of torch's allocator over four steps, with the weights and the optimizer's state.
"""

import argparse
import warnings

import torch
from apex import amp
from reporting import print_table
from torch.profiler import ProfilerActivity, profile
from transformers import SwinConfig, SwinForImageClassification

import halfstep

_STEPS, _BATCH = 4, 32


def train(set_up: str) -> tuple[float, object]:
    """The last loss, and what holds the weights and the state."""
    torch.manual_seed(0)
    config = SwinConfig(
        image_size=64, embed_dim=32, depths=[2, 2, 2], num_heads=[2, 4, 8], window_size=4
    )
    model = SwinForImageClassification(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    run = None
    if set_up.startswith("O"):
        amp.initialize(model, optimizer, opt_level=set_up, max_loss_scale=128, verbosity=0)
    else:
        scaler = halfstep.LossScaler(init_scale=128)
        run = halfstep.prepare(model, optimizer, precision=set_up, memory="min", scaler=scaler)
    images, labels = torch.randn(_BATCH, 3, 64, 64), torch.randint(2, (_BATCH,))
    for _ in range(_STEPS):
        loss = torch.nn.functional.cross_entropy(model(images).logits, labels)
        if run is None:
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        else:
            run.backward(loss)
            run.step()
    return loss.item(), (model, optimizer, run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("set_up", help="an opt level, or a precision")
    set_up = parser.parse_args().set_up
    warnings.filterwarnings("ignore", "apex.amp is deprecated")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        loss, _held = train(set_up)
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    used = torch.tensor(sizes).cumsum(0) / 2**20
    row = set_up, f"{used.max():.1f}", f"{used.max() - used[-1]:.1f}", repr(loss)
    print_table(("Set-up", "Peak, MiB", "Beyond weights and state", "Last loss"), [row])


if __name__ == "__main__":
    main()
