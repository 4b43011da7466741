import kornia
import numpy as np
import pandas as pd
import pytest
import torch
import toys
from torch import nn

import caabench
from caabench.analysis.convergence import estimate_gap

pytestmark = pytest.mark.usefixtures("device")


class TemplateDetector(nn.Module):
    """Predicts class 1 only within `radius` of `template`. A wide second peak misleads the gradient."""

    def __init__(self, template, decoy, radius):
        super().__init__()
        self.register_buffer("template", template)
        self.register_buffer("decoy", decoy)
        self.radius = radius

    def forward(self, images):
        distance, decoy_distance = (
            (images - target).square().mean((1, 2, 3)).add(1e-12).sqrt()
            for target in (self.template, self.decoy)
        )
        margins = torch.maximum(self.radius - distance, -0.05 - decoy_distance / 2)
        return torch.stack([torch.zeros_like(margins), margins], 1)


@pytest.mark.parametrize(("angle", "tolerance"), [(-17.0, 1.0), (7.0, 1.0), (0.0, 0.001)])
def test_strong_finds_a_narrow_peak_inside_a_wide_rotation_interval(angle, tolerance):
    image = toys.generate_images(1, 16, 16) * 0.6 + 0.1

    def transform(degrees):
        return kornia.geometry.rotate(image + 0.2, torch.tensor([degrees]))

    radius = float((transform(angle + tolerance) - transform(angle)).square().mean().sqrt())
    model = TemplateDetector(transform(angle), transform(30.0), radius)
    outcome = caabench.attack(
        model,
        image.expand(6, -1, -1, -1),
        [0] * 6,
        suite="rotation+brightness",
        intervals={"rotation": (-30, 30)},
    )
    angles = [dict(witness)["rotation"] for witness in outcome.witnesses]
    assert angles == pytest.approx([angle] * 6, abs=2 * tolerance)


def test_images_near_the_boundary_get_more_passes():
    levels = 0.3 - torch.tensor([0.001, 0.02, 0.25])
    images = levels.view(-1, 1, 1, 1).expand(-1, 3, 6, 6)
    outcomes = caabench.evaluate(
        toys.BrighterThanHalf(), (images, [0] * 3), suite="brightness", attack="strong"
    ).outcomes.sort_values("image")
    near, middle, far = outcomes.forward_passes
    assert outcomes.robust.all()
    assert near > 2 * middle > 4 * far


@pytest.mark.parametrize(
    ("broken_passes", "robust_passes", "expected"),
    [
        ([1, 5, 90], [100, 200, 300], 0),
        ([1, 250, 400], [100, 200, 300], 1 / 6),
        ([300] * 9, [100], 1 / 10),
        ([1, 2], [], 0),
    ],
)
def test_estimated_gap_counts_late_breaks(broken_passes, robust_passes, expected):
    passes = np.array(broken_passes + robust_passes)
    is_robust = np.arange(len(passes)) >= len(broken_passes)
    outcomes = pd.DataFrame({"forward_passes": passes, "backward_passes": 0, "robust": is_robust})
    assert estimate_gap(outcomes) == pytest.approx(expected)


@pytest.mark.parametrize(("effort", "expected"), [("quick", [None, None]), ("standard", [None, 0])])
def test_only_a_full_strong_search_reports_an_estimated_gap(effort, expected):
    data = torch.full((2, 3, 4, 4), 0.1), [0, 0]
    report = caabench.evaluate(
        toys.BrighterThanHalf(), data, suite="contrast", attack="fixed,strong", effort=effort
    )
    assert [result["estimated_gap"] for result in report.to_dict()["results"]] == expected
