"""Train a small network with at most 1 MiB of convolution workspace."""

import torch
import torch.nn.functional as F
from torch import nn

import convtune

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(inplace=True),
    nn.Conv2d(16, 32, 3, stride=2),
    nn.ReLU(inplace=True),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, 3),
).to(device)
convtune.convert(model, max_workspace="1MiB")

# The task is to name an image's brightest colour.
labels = torch.randint(3, (32,), device=device)
images = torch.randn(32, 3, 32, 32, device=device) + F.one_hot(labels, 3)[..., None, None]

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
losses = []
for _ in range(20):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"Loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
print(convtune.report())
