"""Adversarial training with composite attacks, in a plain PyTorch loop."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import caabench
from caabench.data.loading import load_data
from caabench.models.loading import load_model


def fine_tune(model, train_set, learning_rate):
    """Train for one epoch on the suite `semantic`."""
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    attack = caabench.CompositeAttack(model, suite="semantic", attack="random", steps=2)
    model.train()
    for images, labels in DataLoader(train_set, batch_size=64, shuffle=True):
        adversarial_images = attack(images, labels)
        loss = F.cross_entropy(model(adversarial_images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    # Substitute your own model and data. The model takes images in [0, 1], so it contains the normalization.
    demo = load_model("demo")
    model = demo.normalization.wrap(demo.network, torch.device("cpu"))
    dataset = load_data("demo")
    ids = dataset.select(0, 224)
    images, labels = dataset.load(ids), torch.from_numpy(dataset.get_labels(10)[ids])
    train_set, test_data = TensorDataset(images[32:], labels[32:]), (images[:32], labels[:32])

    # Three batches only demonstrate the loop. docs/python-api.md has the figures of a longer run.
    print("before:", caabench.evaluate(model, test_data, suite="semantic", attack="strong", effort="quick"))
    fine_tune(model, train_set, learning_rate=2e-5)
    print("after: ", caabench.evaluate(model, test_data, suite="semantic", attack="strong", effort="quick"))
