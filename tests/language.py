"""A real, small GPT-2 and a text that it can learn, for the trainers."""

import torch
from memory.watching import allocator_peak
from transformers import GPT2Config, GPT2LMHeadModel

import halfstep

STEPS, BATCH, RATE = 24, 4, 2e-3


def gpt(seed=0, width=64, dropout=0.0):
    torch.manual_seed(seed)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 96, "n_positions": 32, "n_embd": width, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, **drops, bos_token_id=1, eos_token_id=1, use_cache=False)
    return GPT2LMHeadModel(config)


def texts(count):
    """Runs of tokens that count up by one or two."""
    moves = torch.randint(1, 3, (count, 32), generator=torch.Generator().manual_seed(0))
    return (moves.cumsum(1) + torch.arange(count)[:, None] * 7) % 96


def loss_on(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def final_loss(weights):
    model = gpt().eval()
    model.load_state_dict(weights)
    return loss_on(model, texts(32)).item()


def bare_peak(**options):
    """Of two steps of a wide `gpt`, which is built beforehand."""
    model = gpt(width=256)

    def work():
        optimizer = torch.optim.AdamW(model.parameters(), RATE)
        run = halfstep.prepare(model, optimizer, clip_norm=1.0, **options)
        for tokens in texts(2 * BATCH).split(BATCH):
            run.backward(loss_on(model, tokens))
            run.step()

    return allocator_peak(work)
