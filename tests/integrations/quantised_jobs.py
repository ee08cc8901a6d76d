"""QLoRA on a small Llama, and what stock torch makes of the same batches."""

import torch
from integrations.small_models import bits
from language import loss_on, texts
from support import relative_error

BATCHES = texts(16).split(4)  # two steps of two


def codes_in(state):
    """With their scales."""
    return bits(state, lambda key: "base_layer" in key and "bias" not in key)


def stock(model, optimizer):
    """The `state_dict` after the steps."""
    for index, batch in enumerate(BATCHES):
        (loss_on(model, batch) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def train(run, model, numbers=range(4), rows=slice(None)):
    for index in numbers:
        run.backward(loss_on(model, BATCHES[index][rows]) / 2)
        assert index % 2 == 0 or run.step().applied
    return run.export()


def assert_learnt_alike(found, expected, within=0.06):
    assert codes_in(found) == codes_in(expected)
    zero_at_first = [{k: v for k, v in s.items() if "lora_B" in k} for s in (found, expected)]
    assert (error := relative_error(*zero_at_first)) < within, error


def logits_of(model):
    with torch.no_grad():  # in training mode, where bitsandbytes repacks nothing for the CPU
        return model.train()(BATCHES[0]).logits
