"""The settings of the convergence benchmark. Their threats are scaled so that some images are robust."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Setting:
    model: str
    """A factory of the --catalog file or of small_models.py, or a value of --model."""
    suite: str
    epsilon: str | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    limit: int = 300
    offset: int = 0
    data: str = "cifar10"
    image_size: int | None = None

    @property
    def name(self) -> str:
        bounds = [f"{name}={low:g}:{high:g}" for name, (low, high) in self.intervals.items()]
        return " ".join(filter(None, [self.model, self.suite, self.epsilon, *bounds]))


WIDE_ROTATION = {"rotation": (-30, 30)}
MILD_LIGHTING = {"brightness": (-0.1, 0.1), "contrast": (0.85, 1.15)}
NARROW = {
    "hue": (-1, 1),
    "saturation": (0.9, 1.1),
    "rotation": (-4, 4),
    "brightness": (-0.06, 0.06),
    "contrast": (0.9, 1.1),
}

# The attack is tuned on the first group only.
SETTINGS = {
    "tuning": [
        Setting("silu_cnn", "full", "0.5/255", MILD_LIGHTING, limit=600, offset=1000),
        Setting(
            "silu_cnn", "semantic", None, MILD_LIGHTING | {"rotation": (-15, 15)}, limit=1000, offset=1000
        ),
        Setting("silu_cnn", "rotation+contrast+linf", "1/255", limit=600, offset=1000),
        Setting("small_resnet", "full", "1/255", NARROW, limit=400, offset=1000),
        Setting("small_resnet", "hue+rotation", limit=600, offset=1000),
        Setting("gat-resnet20", "semantic", None, {"rotation": (-20, 20)}, limit=200, offset=1000),
        Setting("gat-resnet20", "full", "2/255", limit=200, offset=1000),
        Setting("weak_resnet20", "linf", "4/255", limit=150, offset=1000),
        Setting("mnist_lenet5", "linf", "0.33", limit=200, offset=1000, data="mnist"),
    ],
    "held-out": [
        Setting("composite_resnet20", "full", "2/255"),
        Setting("composite_resnet20", "semantic", None, WIDE_ROTATION),
        Setting("composite_resnet20", "3a", "4/255"),
        Setting("standard_resnet20", "hue+rotation+brightness"),
        Setting("pooling_cnn", "full", "0.5/255"),
        Setting("pooling_cnn", "semantic", None, WIDE_ROTATION),
        Setting("linf_resnet20_b", "full", "2/255", NARROW, limit=200),
        Setting("mnist_lenet5", "full", "0.1", limit=200, data="mnist"),
        Setting("timm:resnet18.a1_in1k", "rotation+brightness", limit=100, data="imagenet", image_size=128),
    ],
}
