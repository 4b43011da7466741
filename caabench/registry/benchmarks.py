"""Metadata of the named data sets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Benchmark:
    summary: str
    classes: int
    image_size: int
    epsilon: str = "8/255"
    allows_flip: bool = True
    """Whether a horizontal flip preserves the label."""
    channel_count: int = 3


BENCHMARKS = {
    "cifar10": Benchmark("CIFAR-10 (Krizhevsky, 2009)", 10, 32),
    "cifar100": Benchmark("CIFAR-100 (Krizhevsky, 2009)", 100, 32),
    "mnist": Benchmark("MNIST (LeCun et al., 1998)", 10, 28, "0.3", allows_flip=False, channel_count=1),
    "svhn": Benchmark("Street View House Numbers (Netzer et al., 2011)", 10, 32, allows_flip=False),
    "tiny-imagenet": Benchmark("Tiny ImageNet (Stanford CS231n)", 200, 64),
    "imagenet": Benchmark("ILSVRC2012 (Russakovsky et al., 2015), from your own copy", 1000, 224, "4/255"),
    "demo": Benchmark("synthetic road signs, drawn on the spot", 10, 32, allows_flip=False),
}
TEST_SETS_BY_FINGERPRINT = {"92b8afc4d7b9f23b0df184fbc3f53f715e04aa156d55eca1c11118414bd9a5ab": "cifar10"}
"""Test sets that are recognized by content in any array or .npz file."""
TRAINING_SETS_BY_FINGERPRINT = {
    "3cc32ad11b6509117c11bee430d2e45ec4abc5bba1983080974b2b759e1b1710": "cifar10",
    "4dbd67ed71481476261335c07506d4dfdc8109426a4c903a7b442c2fa10060b5": "cifar10",
    "aa142837492ef6c47da4392d0de1f0a35ab83502f07413a2068814c7e8c8f447": "cifar10",
}
"""CIFAR-10's training set in its official order, and its two halves."""


def infer_benchmark(classes: int, side: int) -> str | None:
    """Return the named RGB data set with this class count and a similar image size, if it is unique."""
    matches = [
        name
        for name, benchmark in BENCHMARKS.items()
        if (benchmark.classes, benchmark.channel_count) == (classes, 3)
        and 0.5 < side / benchmark.image_size < 3
    ]
    return matches[0] if len(matches) == 1 else None


def get_default_epsilon(benchmark: str | None, classes: int, side: int) -> str:
    return BENCHMARKS[benchmark or infer_benchmark(classes, side) or "cifar10"].epsilon
