"""Inputs and utilities shared by the model loading tests."""

import torch
import toys

IMAGES = toys.generate_images(2, 32, 32)


def build_seeded(build):
    torch.manual_seed(0)
    return build().eval()


def compute_logits(model, images=IMAGES):
    with torch.no_grad():
        return model.normalization.wrap(model.network.eval(), images.device)(images)


def add_prefix(weights, prefix):
    return {prefix + name: tensor for name, tensor in weights.items()}
