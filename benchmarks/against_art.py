"""Time the paper's attacks in caabench and in ART, on the same model, images and threads."""

from functools import partial

import numpy as np
import torch
from art.attacks.evasion import CompositeAdversarialAttackPyTorch
from art.estimators.classification import PyTorchClassifier
from common import create_parser, load_model_and_data, time_call
from torch import Tensor, nn

import caabench

ART_BATCH = 100
ART_COMPONENTS = {"semantic": (0, 1, 2, 3, 4), "full": (0, 1, 2, 3, 4, 5)}


def run_art(model: nn.Module, images: Tensor, labels: Tensor, suite: str, order: str) -> tuple[float, float]:
    """Return the robust accuracy and the gradient passes per image."""
    gradient_batch_sizes = []

    def count(_: nn.Module, inputs: object, logits: Tensor) -> None:
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient_batch_sizes.append(len(gradient)))

    with torch.no_grad():
        clean_logits = model(images)
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), tuple(images.shape[1:]), clean_logits.shape[1], clip_values=(0, 1)
    )
    attack = CompositeAdversarialAttackPyTorch(
        classifier, ART_COMPONENTS[suite], attack_order=order, batch_size=ART_BATCH, verbose=False
    )
    with model.register_forward_hook(count):
        adversarial_images = attack.generate(images.cpu().numpy(), labels.cpu().numpy())
    with torch.no_grad():
        robust = (clean_logits.argmax(1) == labels) & (
            model(torch.from_numpy(adversarial_images).to(images)).argmax(1) == labels
        )
    return robust.float().mean().item(), sum(gradient_batch_sizes) / len(images)


def run_caabench(
    model: nn.Module, images: Tensor, labels: Tensor, suite: str, order: str
) -> tuple[float, ...]:
    """Return the robust accuracy and the gradient passes per image."""
    (result,) = caabench.evaluate(model, (images, labels), suite=suite, attack=order).results
    return result.robust_accuracy, result.backward_passes / len(images)


def compare_with_art(model: nn.Module, images: Tensor, labels: Tensor, case: str, turns: int) -> str:
    """Return a table row. The two tools alternate `turns` times, so that CPU load affects both equally."""
    suite, order = case.split(":")
    caabench_rows, art_rows = [], []
    for batch in torch.arange(len(images)).split(ART_BATCH)[:turns]:
        metrics, seconds = time_call(partial(run_caabench, model, images, labels, suite, order))
        caabench_rows.append((1000 * seconds / len(images), *metrics))
        metrics, seconds = time_call(partial(run_art, model, images[batch], labels[batch], suite, order))
        art_rows.append((1000 * seconds / len(batch), *metrics))
    caabench_ms, caabench_accuracy, caabench_passes = np.mean(caabench_rows, 0)
    art_ms, art_accuracy, art_passes = np.mean(art_rows, 0)
    speedups = [
        art_row[0] / caabench_row[0] for caabench_row, art_row in zip(caabench_rows, art_rows, strict=True)
    ]
    return (
        f"| {suite}, {order} | {caabench_ms:.1f}, {art_ms:,.0f} "
        f"| {art_ms / caabench_ms:.0f}× ({min(speedups):.0f} to {max(speedups):.0f}) "
        f"| {caabench_passes:.1f}, {art_passes:.0f} | {caabench_accuracy:.1%}, {art_accuracy:.1%} |"
    )


def main() -> None:
    argument_parser = create_parser(__doc__, limit=500)
    argument_parser.add_argument(
        "--turns", type=int, default=2, help="each: all our images, then 100 for ART"
    )
    argument_parser.add_argument(
        "--cases",
        nargs="+",
        default=["full:scheduled", "semantic:scheduled", "full:random"],
        metavar="SUITE:ORDER",
    )
    arguments = argument_parser.parse_args()
    model, images, labels = load_model_and_data(arguments)
    print("| suite, attack | ms an image: ours, ART | ratio | gradient passes | RA |")
    print("|:--|--:|--:|--:|--:|")
    for case in arguments.cases:
        print(compare_with_art(model, images, labels, case, arguments.turns), flush=True)


if __name__ == "__main__":
    main()
