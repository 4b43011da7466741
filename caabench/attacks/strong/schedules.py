"""The sequence of stages of `strong` for each kind of threat model.

A schedule is some initial stages, then rounds. These widen as fewer images remain, so batches stay large.
`benchmarks/convergence` measures any change to them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from caabench.attacks.strong.stages import Explore, Mutate, Refine, SquareSearch, Stage, Sweep
from caabench.threats.chains import ThreatModel

_MAX_ROUND_WIDTH = 8
_SMALL_STEP_SCALE = 0.4
"""With a random start, for models whose single-step training masks the gradients of large steps."""


@dataclass(frozen=True)
class Schedule:
    initial_stages: tuple[Stage, ...]
    create_round: Callable[[bool, int], tuple[Stage, ...]]
    """Takes whether the round's index is odd, and its width: a multiplier of its sample and chain counts."""
    mandatory_counts: tuple[int, int]
    """The leading stages that run on every unbroken image: with the effort `quick`, and with the others."""
    range_weight: float
    """The weight of an image's range of margins in the `StoppingRule`."""

    def iterate_stages(self) -> Iterator[Stage]:
        yield from self.initial_stages
        for index in count():
            yield from self.create_round(index % 2 == 1, min(2 ** (index // 2), _MAX_ROUND_WIDTH))


def _create_scalar_round(is_odd: bool, width: int) -> tuple[Stage, ...]:
    return (
        Explore(24 * width, (0, 0, 1, 2) if is_odd or width > 1 else (0, 0), ((2, min(width, 2)), (3, 1))),
        Sweep(),
        Mutate(12 * width),
        Refine(4, step_scale=0.2 if is_odd else 0.5),
        Mutate(4 * width, ((2, width), (3, 1))),
    )


def _create_composite_round(is_odd: bool, width: int) -> tuple[Stage, ...]:
    """Even rounds search globally, which alone helps a distant image. Odd rounds search locally."""
    repeats = max(width // 2, 1)
    if is_odd:
        return (
            Mutate(10 * width, ((1, 3 * width), (3, repeats), (8, 1))),
            Sweep(ranks=(0, 0, 0, 1), rungs=((5, 1), (12, 1))),
            Mutate(6 * width, ((5, repeats), (12, 1))),
            Refine(20, step_scale=0.3),
        )
    return (
        # Long first rungs from every sample, for models on which a few steps poorly predict many.
        Explore(8 * width, (0,) * 8 * repeats, ((6, 2), (5, 1), (10, 1)), 0.9, has_random_start=True),
        Explore(28 * width, (0, 0, 1, 2, 3) * width, ((4, 2 * repeats), (3, 1), (10, 1))),
        Sweep(ranks=(0, 0, 0), rungs=((3, 1), (8, 1))),
        Refine(12 * min(width, 3), step_scale=0.6),
    )


def _create_noise_round(is_odd: bool, width: int) -> tuple[Stage, ...]:
    if is_odd:
        restarts = Explore(
            1, (0,) * 8 * width, ((4, 2 * width), (8, width), (16, 1)), 1.3, has_random_start=True
        )
        return restarts, Refine(12 * width, step_scale=0.3)
    # One step towards each likely class ranks the targets by their linearized distance.
    rungs = ((1, 4), (3, 2), (8 * min(width, 4), 1))
    return Explore(1, tuple(range(10)), rungs, has_random_start=width > 1), Refine(12 * width, step_scale=0.7)


def _create_filter_round(is_odd: bool, width: int) -> tuple[Stage, ...]:
    return (
        Explore(24, (1, 2, 3), ((60, 1), (100, 1))),
        Mutate(4, ((30, 1),)),
        Refine(250, step_scale=0.5),
        Refine(250, step_scale=0.15),
    )


# Sample counts increase gradually, so that an easily misclassified image costs few passes.
_FIRST_SAMPLES = (Explore(1), Explore(1))
_SCALARS = Schedule(
    (*_FIRST_SAMPLES, Explore(2), Explore(4), Explore(8), Refine(3, step_scale=1), Explore(16), Sweep()),
    _create_scalar_round,
    mandatory_counts=(5, 5),
    range_weight=0.8,
)
_COMPOSITE = Schedule(
    (
        *_FIRST_SAMPLES,
        Explore(4, (0,), ((4, 1),)),
        SquareSearch(64),
        Explore(10, (0,), ((4, 1),)),
        # Ascend from every sample, as the margin without noise can point to the wrong corner.
        Explore(4, (0,) * 4, ((4, 1), (6, 1)), _SMALL_STEP_SCALE, has_random_start=True),
        SquareSearch(),
    ),
    _create_composite_round,
    mandatory_counts=(4, 7),
    range_weight=1.7,
)
_NOISE = Schedule(
    (
        Explore(1, (0,), ((4, 1),)),
        SquareSearch(64),
        Explore(1, (1, 2), ((1, 1), (4, 1))),
        Explore(1, (0,), ((8, 1),), _SMALL_STEP_SCALE, has_random_start=True),
        SquareSearch(),
    ),
    _create_noise_round,
    mandatory_counts=(2, 5),
    range_weight=0.3,
)
# Staying below a filter's threshold needs many more, smaller steps.
_FILTER = Schedule(
    (Explore(1), Explore(8), Explore(4, (0,), ((30, 1),)), Explore(16, (0,), ((80, 1),))),
    _create_filter_round,
    mandatory_counts=(3, 3),
    range_weight=4,
)


def select_schedule(threat: ThreatModel, *, is_filter_aware: bool = False) -> Schedule:
    if threat.noise_index is None:
        return _SCALARS
    if is_filter_aware:
        return _FILTER
    return _COMPOSITE if threat.is_scalar.any() else _NOISE
