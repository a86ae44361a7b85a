"""python with_lightning.py fit --config lightning.yaml"""

import lightning
import torch
import toy
from lightning.pytorch.cli import LightningCLI


class Module(lightning.LightningModule):
    def __init__(self, recompute: bool = False):
        super().__init__()
        self.network = toy.Model(recompute=recompute)

    def training_step(self, batch, index):
        return self.network(*batch)

    def validation_step(self, batch, index):
        self.log("validation_loss", self.network(*batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return torch.utils.data.DataLoader(toy.dataset(), self.batch_size)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(toy.dataset(16), 8)


LightningCLI(Module, Data)
