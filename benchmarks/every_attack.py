"""Time each attack through the API, and compare it with the model's peak throughput."""

import time
from functools import partial

import numpy as np
import torch
from common import create_parser, load_model_and_data, time_call
from torch import Tensor, nn

import caabench
from caabench.engine.classifier import Classifier
from caabench.engine.losses import cross_entropy
from caabench.engine.search_model import SearchModel

SECONDS_PER_TRIAL = 0.5


def measure_peak_seconds(model: nn.Module, images: Tensor, precision: str) -> list[float]:
    """Return the seconds per image of a forward and of a gradient pass, at the best batch size."""
    classifier = Classifier(model, images[:4])
    search_model, default_size = (
        SearchModel(classifier, images[:4], optimize=precision == "auto"),
        classifier.batch_size,
    )

    def measure_seconds(size: int, loss: object) -> float:
        classifier.batcher.size = size
        batch = images[torch.arange(size) % len(images)]
        run_pass = partial(
            search_model.search, batch, torch.zeros(size, 2, dtype=int, device=images.device), loss
        )
        run_pass()
        times, deadline = [], time.perf_counter() + SECONDS_PER_TRIAL
        while len(times) < 3 or time.perf_counter() < deadline:
            times.append(time_call(run_pass)[1])
        return float(torch.tensor(times).median()) / size

    sizes = (max(default_size // 2, 1), default_size, 2 * default_size)
    return [min(measure_seconds(size, loss) for size in sizes) for loss in (None, cross_entropy)]


def main() -> None:
    argument_parser = create_parser(__doc__, limit=500)
    argument_parser.add_argument("--filter", help="for the attacks that need one")
    argument_parser.add_argument(
        "--cases", nargs="+", default=["full:random", "full:scheduled", "full:strong"], metavar="SUITE:ATTACK"
    )
    argument_parser.add_argument(
        "--precision", default="auto", help="with float32, the peak is the unmodified model's"
    )
    arguments = argument_parser.parse_args()
    model, images, labels = load_model_and_data(arguments)
    measure_peak = partial(measure_peak_seconds, model, images, arguments.precision)
    peak_after = measure_peak()
    print("| suite, attack | seconds: call, attack | passes | RA | of the peak | call / model alone |")
    print("|:--|--:|--:|--:|--:|--:|")
    for case in arguments.cases:
        suite, attack = case.split(":")
        options = {
            "suite": suite,
            "attack": attack,
            "filter": arguments.filter,
            "precision": arguments.precision,
        }
        report, seconds = time_call(partial(caabench.evaluate, model, (images, labels), **options))
        (result,) = report.results
        # The mean of the rates before and after, since a shared machine's speed drifts.
        peak_before, peak_after = peak_after, measure_peak()
        forward_seconds, gradient_seconds = np.mean([peak_before, peak_after], 0)
        attack_peak_seconds = (
            result.backward_passes * gradient_seconds
            + (result.forward_passes - result.backward_passes) * forward_seconds
        )
        call_peak_seconds = attack_peak_seconds + len(images) * forward_seconds  # with the clean pass
        print(
            f"| {suite}, {attack} | {seconds:.1f}, {result.seconds:.1f} "
            f"| {result.forward_passes / len(images):.0f}+{result.backward_passes / len(images):.0f} "
            f"| {result.robust_accuracy:.1%} | {attack_peak_seconds / result.seconds:.0%} "
            f"| {seconds / call_peak_seconds:.2f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()
