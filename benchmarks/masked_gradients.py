"""Compare robust accuracy under `strong` with and without the gradient masking of each defence."""

import independent_defences
import masking_defences
import torch
from common import create_parser, load_model_and_data

import caabench

DEFENCES = masking_defences.DEFENCES | independent_defences.DEFENCES


def main() -> None:
    argument_parser = create_parser(__doc__, limit=200)
    argument_parser.add_argument("--suite", default="linf,3a")
    argument_parser.add_argument("--epsilon")
    argument_parser.add_argument("--rows", type=int, nargs="+", default=range(len(DEFENCES)), help="from 0")
    arguments = argument_parser.parse_args()
    network, images, labels = load_model_and_data(arguments)
    options = {
        "suite": arguments.suite,
        "epsilon": arguments.epsilon,
        "attack": "strong",
        "normalize": "none",
    }
    plain_reports = {}  # keyed by the plain model's logits, since many defences share a plain model
    suites = arguments.suite.split(",")
    print(f"RA in %: masked, plain\n\n| defence | {' | '.join(suites)} | surrogate |")
    print(f"|:--|{'--:|' * len(suites)}:--|")
    for name in (list(DEFENCES)[index] for index in arguments.rows):
        masked_model, plain_model = DEFENCES[name](network)
        with torch.no_grad():
            key = tuple(plain_model(images[:1])[0].tolist())
        if key not in plain_reports:
            plain_reports[key] = caabench.evaluate(plain_model, (images, labels), **options)
        device = "cpu" if name == "int8 convolutions" else None  # torch has no quantized GPU kernel
        masked_report = caabench.evaluate(masked_model, (images, labels), device=device, **options)
        pairs = zip(masked_report.results, plain_reports[key].results, strict=True)
        cells = " | ".join(f"{100 * a.robust_accuracy:.1f}, {100 * b.robust_accuracy:.1f}" for a, b in pairs)
        print(f"| {name} | {cells} | {masked_report.manifest.surrogate_gradient} |", flush=True)


if __name__ == "__main__":
    main()
