"""Trains a small network in a loop of its own, which accelerate compiles."""

import accelerate
import torch
from torch import nn

torch.manual_seed(0)
accelerator = accelerate.Accelerator(dynamo_backend="inductor", gradient_accumulation_steps=2)
torch.backends.cuda.matmul.allow_tf32 = False
model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
data = torch.utils.data.TensorDataset(torch.randn(32, 16), torch.randint(4, (32,)))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(data, 8)
)
losses = []
for inputs, labels in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.detach())
result = losses, list(model.parameters())
