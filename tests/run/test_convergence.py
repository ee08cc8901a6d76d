"""16-bit training learns real text as well as fp32 does."""

import functools
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import halfstep

TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
WINDOW, WIDTH, STEPS = 16, 32, 300

pytestmark = pytest.mark.slow


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(WINDOW, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 64, 0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, starts):
        text = TEXT[starts[:, None] + torch.arange(WINDOW + 1)]
        mask = nn.Transformer.generate_square_subsequent_mask(WINDOW)
        h = self.block(self.tokens(text[:, :-1]) + self.places.weight, mask, is_causal=True)
        return F.cross_entropy(self.head(h).flatten(0, 1), text[:, 1:].flatten())


@functools.cache
def final_loss(precision=None):
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    run = precision and halfstep.prepare(model, optimizer, precision=precision)
    for starts in torch.randint(len(TEXT) - WINDOW, (STEPS, 8)):
        if run:
            run.backward(model(starts))
            run.step()
        else:
            model(starts).backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return model(torch.arange(0, len(TEXT) - WINDOW, 1000)).item()


def test_the_loss_ends_within_one_percent_of_fp32s(narrow):
    assert final_loss() < 3  # it starts near ln 128 = 4.85
    assert final_loss(narrow) == pytest.approx(final_loss(), rel=0.01)
