"""Compare a curve with separate `strong` runs at its eight scales, or on one scalar with a dense sweep."""

import numpy as np
import torch
from common import create_parser, load_model_and_data
from torch import Tensor, nn

import caabench
from caabench.registry.components import COMPONENT_SPECS
from caabench.threats.components import COMPONENTS

SCALES = np.arange(1, 9) / 8
SWEEP_POINTS = 1000


def compare_with_strong(model: nn.Module, images: Tensor, labels: Tensor, suite: str) -> str:
    curve = caabench.compute_curve(model, (images, labels), suite=suite).to_dict()["curves"][0]
    results = []
    for scale in SCALES:
        intervals = {
            name: spec.scale_interval(spec.default_interval, scale) for name, spec in COMPONENT_SPECS.items()
        }
        options = {"epsilon": intervals.pop("linf")[1], "intervals": intervals}
        results += caabench.evaluate(model, (images, labels), suite=suite, attack="strong", **options).results
    differences = [
        100 * (point["robust_accuracy"] - result.robust_accuracy)
        for point, result in zip(curve["points"][1:], results, strict=True)
    ]
    curve_passes = (curve["forward_passes"] + curve["backward_passes"]) / len(images)
    strong_passes = sum(result.forward_passes + result.backward_passes for result in results) / len(images)
    return (
        f"| {suite} | area {curve['area']:.1%} "
        f"| less strong: {' '.join(f'{value:+.1f}' for value in differences)} "
        f"| passes {curve_passes:.0f} of {strong_passes:.0f}: {curve_passes / strong_passes:.2f} |"
    )


@torch.no_grad()
def compare_with_sweep(model: nn.Module, images: Tensor, labels: Tensor, name: str) -> str:
    spec = COMPONENT_SPECS[name]
    low, high = spec.default_interval
    values = torch.linspace(low, high, SWEEP_POINTS, device=images.device)
    values = values[(values - spec.identity).abs().argsort()]
    expected = np.where((model(images).argmax(1) == labels).cpu(), np.inf, 0)
    for index in np.flatnonzero(expected):
        for block in values.split(100):
            swept = COMPONENTS[name](low, high).apply(images[index].expand(len(block), -1, -1, -1), block)
            if len(breaks := block[model(swept).argmax(1) != labels[index]]):
                expected[index] = abs(float(breaks[0]) - spec.identity) / (high - spec.identity)
                break
    actual = caabench.compute_curve(model, (images, labels), suite=name).minimal_scales
    # A scale spans half of the interval.
    agreement = np.isclose(actual, expected, rtol=0, atol=0.02).mean()
    return f"| {name} | {agreement:.1%} of the images are within 1% of the interval of a sweep |"


def main() -> None:
    argument_parser = create_parser(__doc__, limit=300)
    argument_parser.add_argument("--suites", nargs="+", default=["semantic", "3b", "full", "hue"])
    arguments = argument_parser.parse_args()
    inputs = load_model_and_data(arguments)
    for suite in arguments.suites:
        is_scalar = suite in COMPONENT_SPECS and not COMPONENT_SPECS[suite].is_per_pixel
        print((compare_with_sweep if is_scalar else compare_with_strong)(*inputs, suite), flush=True)


if __name__ == "__main__":
    main()
