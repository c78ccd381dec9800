"""Convolves CuPy arrays within a budget, with no torch. It needs a GPU."""

import cupy

import convtune

images = cupy.empty((8, 32, 32, 32), "float32")
weight = cupy.empty((32, 32, 3, 3), "float32")
images[...], weight[...] = 1, 0.5

with convtune.override(max_workspace="1MiB"):
    output = convtune.cupy.conv(images, weight, padding=1)
    d_images = convtune.cupy.conv_backward_data(output, weight, images.shape, padding=1)
    d_weight = convtune.cupy.conv_backward_filter(images, output, weight.shape, padding=1)

print("an inner element:", float(output[0, 0, 1, 1]))
print(convtune.report())
