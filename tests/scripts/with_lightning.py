"""Trains and validates a compiled LightningModule."""

import lightning
import torch
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.SiLU(), nn.Linear(32, 4))

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


torch.manual_seed(0)
model = Classifier()
data = torch.utils.data.TensorDataset(torch.randn(32, 16), torch.randint(4, (32,)))
loader = torch.utils.data.DataLoader(data, 8)
trainer = lightning.Trainer(devices=1, max_epochs=2, logger=False, enable_checkpointing=False)
trainer.fit(torch.compile(model), loader, loader)
result = trainer.callback_metrics, model.state_dict()
