"""A whole LightningModule, compiled. Its steps run as Python, and the modules that they call as programs."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn

import flaxbridge as fb


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 8))
        self.losses = []

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def training_step(self, x, index):
        code = self.encoder(x)
        loss = F.mse_loss(self.decoder(code), x) + 0.1 * code.abs().mean()
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, x, index):
        self.losses.append(F.mse_loss(self(x), x).item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def losses(compile=fb.compile):
    torch.manual_seed(0)
    model, loader = compile(Autoencoder()), torch.utils.data.DataLoader(torch.randn(16, 8), 8)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    lightning.Trainer(max_epochs=2, devices=1, num_sanity_val_steps=0, **quiet).fit(model, loader, loader)
    return model.losses


if __name__ == "__main__":
    print(losses())
