"""Compare pyautoattack with caabench's `autoattack` and `strong` attacks on the linf suite."""

from functools import partial

from common import create_parser, load_model_and_data, time_call
from pyautoattack import AutoAttack

import caabench
from caabench.threats.intervals import parse_epsilon


def main() -> None:
    argument_parser = create_parser(__doc__, limit=200)
    argument_parser.add_argument("--epsilon", default="8/255")
    arguments = argument_parser.parse_args()
    model, images, labels = load_model_and_data(arguments)
    reference_attack = AutoAttack(model, eps=parse_epsilon(arguments.epsilon), seed=0, device=images.device)
    (_, predictions), reference_seconds = time_call(
        partial(reference_attack.run_standard_evaluation, images, labels)
    )
    print("| attack | RA | seconds | speed |\n|:--|--:|--:|--:|")
    print(
        f"| pyautoattack | {(predictions == labels).float().mean():.1%} | {reference_seconds:.0f} | 1× |",
        flush=True,
    )
    for attack in ("strong", "autoattack"):
        options = {"suite": "linf", "attack": attack, "epsilon": arguments.epsilon}
        report, seconds = time_call(partial(caabench.evaluate, model, (images, labels), **options))
        accuracy = report.results[0].robust_accuracy
        print(
            f"| `{attack}` | {accuracy:.1%} | {seconds:.1f} | {reference_seconds / seconds:.1f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()
