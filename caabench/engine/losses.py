"""Per-row losses that attacks maximize.

`classes` is (rows, 2): the label and the target class. A row whose target equals its label is untargeted.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from caabench.models.outputs import compute_margins


def negate_loss(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda logits, classes: -loss(logits, classes)


def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    return F.cross_entropy(logits, classes[:, 0], reduction="none")


def soft_margin_loss(logits: Tensor, classes: Tensor, temperature: float) -> Tensor:
    """Return the target logit minus the label logit; if untargeted, use logsumexp over the wrong classes.

    Unlike cross-entropy, its gradient does not vanish for confident predictions.
    """
    scaled, labels = logits / temperature, classes[:, :1]
    label_logits, target_logits = scaled.gather(1, classes).unbind(1)
    smooth_max = scaled.scatter(1, labels, -torch.inf).logsumexp(1)
    return target_logits.where(classes[:, 0] != classes[:, 1], smooth_max) - label_logits


def margin_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the Carlini-Wagner loss: the target logit, or the top wrong logit, minus the label logit."""
    label_logits, target_logits = logits.gather(1, classes).unbind(1)
    return (target_logits - label_logits).where(
        classes[:, 0] != classes[:, 1], compute_margins(logits, classes[:, 0])
    )
