"""Train with Lightning: python examples/with_lightning.py"""

import lightning
import torch
from torch import nn

from halfstep.integrations.lightning import TrainerPrecision


class Flipper(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch), batch.flip(1))
        print(f"step {self.global_step} loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


torch.manual_seed(0)
trainer = lightning.Trainer(
    plugins=[TrainerPrecision("bf16", state="compact")],
    gradient_clip_val=1.0,
    max_epochs=1,
    devices=1,
    barebones=True,
)
trainer.fit(Flipper(), torch.utils.data.DataLoader(torch.randn(40 * 64, 64), batch_size=64))
