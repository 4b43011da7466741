"""One accuracy in a leaderboard, and the conditions under which two are comparable."""

from dataclasses import dataclass, fields

from caabench.registry.attacks import CURVE
from caabench.registry.benchmarks import BENCHMARKS
from caabench.registry.components import BUILT_IN_COMPONENTS, PAPER_COMPONENTS
from caabench.registry.settings import AttackSettings
from caabench.storage.image_sets import encode_image_set, find_overlap_conflict

CLEAN, AUTOATTACK, BEST_KNOWN = "clean", "autoattack", "best-known"
MEASURED = "measured"
NOT_STANDARD, MASKED, HD_ACC = "not-standard", "masked-gradients", "hd-acc"
_DEFAULT_SETTINGS = {f"{field.name}={field.default}".lower() for field in fields(AttackSettings)}


@dataclass(frozen=True, kw_only=True)
class LeaderboardRow:
    """The columns of a leaderboard file, which docs/ranking.md describes. Text is empty where unknown."""

    dataset: str = ""
    model: str
    id: str = ""
    suite: str
    attack: str = ""
    percent: float
    """The accuracy, or the area for the attack `curve`."""
    epsilon: str = ""
    intervals: str = ""
    source: str = ""
    images: str = ""
    settings: str = ""
    caveat: str = ""
    revision: str = ""
    precision: str = ""
    seeds: str = ""
    version: str = ""
    model_fingerprint: str = ""
    data_fingerprint: str = ""
    image_size: str = ""
    image_indices: str = ""
    image_channels: str = ""
    area_interval: tuple[float, ...] = ()
    """The bounds of the 95% interval of a curve's area, in percent."""
    curve_percents: tuple[float, ...] = ()
    """A curve's robust accuracies at evenly spaced scales from 0 to `max_scale`."""

    @property
    def is_area(self) -> bool:
        return self.attack == CURVE

    @property
    def max_scale(self) -> float:
        settings = dict(part.partition("=")[::2] for part in self.settings.lower().split())
        return float(settings.get("max_scale", AttackSettings.max_scale))

    @property
    def curve_points(self) -> list[tuple[float, float]]:
        """(scale, percent) for each of `curve_percents`."""
        return [
            (self.max_scale * index / (len(self.curve_percents) - 1), percent)
            for index, percent in enumerate(self.curve_percents)
        ]

    @property
    def extra_components(self) -> tuple[str, ...]:
        """The suite's components that are not the paper's. A registered one is always in `intervals`."""
        known_names = {*BUILT_IN_COMPONENTS, *(part.partition("=")[0] for part in self.intervals.split())}
        return tuple(sorted(known_names.intersection(self.suite.split("+")).difference(PAPER_COMPONENTS)))

    @property
    def model_key(self) -> tuple[str, str]:
        return self.model, self.model_fingerprint or self.source.partition(", Table")[0]

    @property
    def variant(self) -> str:
        """The settings that are not the defaults."""
        return " ".join(part for part in self.settings.split() if part.lower() not in _DEFAULT_SETTINGS)

    def get_image_size(self) -> str:
        """Return HEIGHTxWIDTH. If none is recorded, as in a published row, use the data set's default."""
        benchmark = BENCHMARKS.get(self.dataset)
        return self.image_size or (f"{benchmark.image_size}x{benchmark.image_size}" if benchmark else "")

    def get_channel_count(self) -> int:
        """Return the channels of the attacked images. A row that records none is on RGB images."""
        return int(self.image_channels or 3)

    def find_data_conflict(self, other: "LeaderboardRow") -> str | None:
        """Describe how the images of the two rows differ, if that makes them incomparable."""
        if _are_known_and_different(self.dataset, other.dataset):
            return f"data sets ({self.dataset} and {other.dataset})"
        if self.get_channel_count() != other.get_channel_count():
            return f"image_channels ({self.get_channel_count()} and {other.get_channel_count()})"
        if _are_known_and_different(self.data_fingerprint, other.data_fingerprint):
            return f"copies of {self.dataset}"
        if _are_known_and_different(self.get_image_size(), other.get_image_size()):
            return f"image sizes ({self.get_image_size()} and {other.get_image_size()})"
        return self.find_index_conflict(other)

    def find_index_conflict(self, other: "LeaderboardRow") -> str | None:
        if self.image_indices and other.image_indices:
            conflict = find_overlap_conflict(self.image_indices, other.image_indices)
            return conflict and f"images ({conflict})"
        # A format 1 row has only a count, so assume the indices 0 to `images` - 1. This holds only if
        # `--limit` reads the data set in stored order, which a contiguous range in the other row indicates.
        legacy, current = (other, self) if self.image_indices else (self, other)
        is_contiguous = current.image_indices.count("..") == 1
        if legacy.source == MEASURED and int(legacy.images or 0) > 0 and is_contiguous:
            assumed_indices = encode_image_set([(0, int(legacy.images))])
            conflict = find_overlap_conflict(assumed_indices, current.image_indices)
            return conflict and f"images ({conflict}; a row without image_indices counts from image 0)"
        return None

    def find_conflict(self, other: "LeaderboardRow") -> str | None:
        """Describe why the two rows cannot be in one ranking, if there is a reason."""
        if conflict := self.find_data_conflict(other):
            return conflict
        if CLEAN not in (self.suite, other.suite) and self.extra_components != other.extra_components:
            return f"components (the suites {self.suite} and {other.suite})"
        if _are_known_and_different(self.epsilon, other.epsilon):
            return f"epsilons ({self.epsilon} and {other.epsilon})"
        if self.intervals != other.intervals:
            return f"intervals ({_format_pair(self.intervals, other.intervals)})"
        if self.attack == other.attack != AUTOATTACK:
            if self.variant != other.variant:
                return f"settings of {self.attack} ({_format_pair(self.variant, other.variant)})"
            if _are_known_and_different(self.revision, other.revision):
                return f"revisions of {self.attack}"
        return None


def _are_known_and_different(first: str, second: str) -> bool:
    return bool(first and second and first != second)


def _format_pair(first: str, second: str) -> str:
    return f"{first or 'the default'} and {second or 'the default'}"


def format_epsilon(epsilon: float) -> str:
    levels = round(epsilon * 255)
    return f"{levels}/255" if abs(epsilon * 255 - levels) < 1e-3 and epsilon < 1 else f"{epsilon:.6g}"
