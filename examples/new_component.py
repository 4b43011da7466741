"""A new component. Run this file, or give it to a command:

caabench evaluate --model demo --plugin examples/new_component.py --suite vignette+hue
"""

import torch

import caabench


@caabench.register_component
class Vignette(caabench.Component):
    """Darkens the corners by the given fraction."""

    name, interval, identity = "vignette", (0.0, 0.5), 0.0

    def apply(self, images, values):
        y, x = (torch.linspace(-1, 1, size, device=images.device) for size in images.shape[2:])
        distances = (y[:, None] ** 2 + x**2) / 2
        return (images * (1 - values.view(-1, 1, 1, 1) * distances)).clamp(0, 1)


if __name__ == "__main__":
    print(caabench.evaluate("demo", suite="vignette,vignette+hue", attack="strong", limit=32))
