"""Put a budget on someone else's model without changing it. Needs torchvision."""

import torch
import torchvision

import convtune

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.resnet18().eval().to(device)
images = torch.randn(2, 3, 64, 64, device=device)

with torch.inference_mode():
    expected = model(images)
    with convtune.enable(max_workspace="4MiB"):
        logits = model(images)

print(f"Largest difference from torch: {(logits - expected).abs().max():.1e}")
print(convtune.report())
