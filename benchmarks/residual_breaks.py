"""Count the images that survive `strong`, but not --effort thorough or examples from a sibling model.

A model that only misleads the gradient loses many images to them.
"""

import argparse

import torch
from common import create_parser, load_model_and_data

import caabench

TRANSFER_ATTACKS = ("random", "joint", "random", "joint")  # each has its own seed


def main() -> None:
    argument_parser = create_parser(__doc__, limit=1000)
    argument_parser.add_argument("--sibling", required=True, help="a model that was trained similarly")
    argument_parser.add_argument("--suite", default="full")
    arguments = argument_parser.parse_args()
    model, images, labels = load_model_and_data(arguments)
    sibling, _, _ = load_model_and_data(argparse.Namespace(**vars(arguments) | {"model": arguments.sibling}))
    is_robust = torch.as_tensor(caabench.attack(model, images, labels, suite=arguments.suite).robust).cpu()
    images, labels = images[is_robust], labels[is_robust]
    print(f"{arguments.suite}: {len(images)} of {len(is_robust)} images survive strong", flush=True)

    is_transferred = torch.zeros(len(images), dtype=torch.bool)
    for seed, name in enumerate(TRANSFER_ATTACKS):
        examples = caabench.CompositeAttack(sibling, suite=arguments.suite, attack=name, seed=seed)(
            images, labels
        )
        with torch.no_grad():
            is_transferred |= (model(examples).argmax(1) != labels).cpu()
    print(f"broken by transfer: {is_transferred.sum()}", flush=True)
    outcome = caabench.attack(model, images, labels, suite=arguments.suite, effort="thorough", seed=1)
    is_broken = ~torch.as_tensor(outcome.robust).cpu()
    print(f"broken by thorough: {is_broken.sum()}; by either: {(is_broken | is_transferred).sum()}")


if __name__ == "__main__":
    main()
