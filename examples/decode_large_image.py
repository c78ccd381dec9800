"""Decode one large image with at most 8 MiB of convolution workspace.

A batch of one cannot be split by sample, so convtune cuts the image into bands.
Usage: python decode_large_image.py [SIZE]
"""

import sys

import torch
from torch import nn

import convtune

size = int(sys.argv[1]) if len(sys.argv) > 1 else 1024
device = "cuda" if torch.cuda.is_available() else "cpu"
decoder = nn.Sequential(
    nn.Conv2d(4, 32, 3, padding=1),
    nn.SiLU(),
    nn.ConvTranspose2d(32, 32, 4, stride=2, padding=1),
    nn.SiLU(),
    nn.Upsample(scale_factor=2),
    nn.Conv2d(32, 16, 3, padding=1),
    nn.SiLU(),
    nn.Conv2d(16, 3, 3, padding=1),
).to(device)
latent = torch.randn(1, 4, size // 4, size // 4, device=device)

# Each layer runs once, so timing the alternatives would not pay.
convtune.convert(decoder, max_workspace="8MiB", cudnn_conv_algo_search="HEURISTIC")
with torch.inference_mode():
    image = decoder(latent)

print(f"Decoded {tuple(image.shape)}")
print(f"Peak workspace: {convtune.stats().peak_workspace_bytes / 2**20:.1f} MiB")
print(convtune.report())
