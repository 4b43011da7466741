"""Time `CompositeAttack` and ART's composite attack on training batches, with equal components and steps.

On a CPU the times are the process's CPU time, so that other load on the machine does not count.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from against_art import ART_COMPONENTS
from art.attacks.evasion import CompositeAdversarialAttackPyTorch
from art.estimators.classification import PyTorchClassifier
from common import create_parser, load_model_and_data
from torch import Tensor, nn

import caabench

BATCH_SIZE = 128


def read_clock(device: torch.device) -> float:
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()


class TimedModel(nn.Module):
    """Sums the time inside the forward and backward passes of `model`, and counts the backward passes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.seconds, self.backward_passes = model, 0.0, 0

    def forward(self, images: Tensor) -> Tensor:
        images = images.view_as(images)  # a new autograd node, whose hook ends the model's backward pass
        self._start_timer(images)
        logits = self.model(images)
        self.seconds += read_clock(images.device) - self._start_time
        if images.requires_grad and logits.requires_grad:
            logits.register_hook(self._start_timer)
            images.register_hook(self._record_backward)
        return logits

    def _start_timer(self, tensor: Tensor) -> None:
        self._start_time = read_clock(tensor.device)

    def _record_backward(self, gradient: Tensor) -> None:
        self.seconds += read_clock(gradient.device) - self._start_time
        self.backward_passes += len(gradient)


def measure_batch(
    attack: Callable[..., Tensor], model: TimedModel, images: Tensor, labels: Tensor
) -> list[float]:
    """Return the seconds, the seconds in the model, the gradient passes per image and the accuracy."""
    model.seconds, model.backward_passes, start = 0.0, 0, read_clock(images.device)
    adversarial_images = attack(images, labels)
    seconds = read_clock(images.device) - start
    with torch.no_grad():
        accuracy = (model.model(adversarial_images).argmax(1) == labels).float().mean().item()
    return [seconds, model.seconds, model.backward_passes / len(images), accuracy]


def run_art(attack: CompositeAdversarialAttackPyTorch, images: Tensor, labels: Tensor) -> Tensor:
    return torch.from_numpy(attack.generate(images.cpu().numpy(), labels.cpu().numpy())).to(images)


def main() -> None:
    argument_parser = create_parser(__doc__, limit=3 * BATCH_SIZE)
    argument_parser.add_argument("--suites", nargs="+", default=list(ART_COMPONENTS), choices=ART_COMPONENTS)
    argument_parser.add_argument("--steps", type=int, default=7)
    arguments = argument_parser.parse_args()
    network, images, labels = load_model_and_data(arguments)
    with torch.no_grad():
        class_count = network(images[:1]).shape[1]
    model = TimedModel(network)
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), tuple(images.shape[1:]), class_count, clip_values=(0, 1)
    )
    print("| suite | attack | seconds a batch | in the model | gradient passes | accuracy on the result |")
    print("|:--|:--|--:|--:|--:|--:|")
    for suite in arguments.suites:
        art_attack = CompositeAdversarialAttackPyTorch(
            classifier,
            ART_COMPONENTS[suite],
            attack_order="random",
            max_iter=1,
            max_inner_iter=arguments.steps,
            batch_size=BATCH_SIZE,
            verbose=False,
        )
        attacks = {
            "CompositeAttack": caabench.CompositeAttack(model, suite=suite, steps=arguments.steps, seed=0),
            "ART": partial(run_art, art_attack),
        }
        measurements = [  # the attacks alternate, so that a change in load affects both
            [measure_batch(attack, model, *batch) for attack in attacks.values()]
            for batch in zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True)
        ]
        for name, (seconds, model_seconds, passes, accuracy) in zip(
            attacks, np.mean(measurements, 0), strict=True
        ):
            print(
                f"| {suite} | {name} | {seconds:.2f} | {model_seconds / seconds:.1%} "
                f"| {passes:.1f} | {accuracy:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
