"""The public function `caabench.register_attack`."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caabench.attacks.custom.adapter import OPTIONAL_KEYWORDS, CustomAttack
from caabench.attacks.custom.fingerprint import compute_attack_fingerprint
from caabench.attacks.custom.results import convert_to_tensor
from caabench.errors import InputError, validate_int_range, wrap_input_errors
from caabench.registry.attacks import ATTACKS, Attack
from caabench.registry.suites import parse_suites

_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")  # the name is part of file names


def register_attack(
    name: str,
    attack: Callable[..., Any] | Tensor | np.ndarray,
    *,
    suite: str | None = None,
    revision: int = 1,
) -> None:
    """Make an attack available to `evaluate` and `attack` as `name`, replacing an earlier one of that name.

    Results outside the suite's threat model never count, and are reported in the run's notes. The others
    count once the user's model misclassifies them in float32.

    Args:
        name: Up to 40 letters, digits, hyphens and underscores, starting with a letter.
        attack: A function `(model, images, labels, epsilon)` that is called on each batch. It returns the
            perturbed images (N, C, H, W), or a list with None or a witness for each image, such as
            `[("hue", 1.2), ("linf", noise)]`. It also gets the keywords `intervals`, `image_ids` and
            `target_labels` if it declares them. Or images that were computed elsewhere: a tensor or array
            (N, C, H, W) of floats in [0, 1] or of uint8, whose row i belongs to image i of the data set.
        suite: The only suite that the attack supports. None runs it on every requested suite.
        revision: Increment it when the results change though the function's source does not, so that
            stored outcomes are not reused.

    Raises:
        InputError: An argument is invalid, or `name` is that of a built-in attack.
    """
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
        raise InputError(
            "an attack's name must be up to 40 letters, digits, hyphens and underscores, starting with a "
            f"letter, not {name!r}"
        )
    existing_name = next((other for other in ATTACKS if other.lower() == name.lower()), None)
    if existing_name and ATTACKS[existing_name].fingerprint is None:
        raise InputError(f"{existing_name} is a built-in attack. Register yours under another name")
    validate_int_range("revision", revision, 1, 10**9)
    suites = [] if suite is None else parse_suites(suite)
    if len(suites) > 1:
        raise InputError(f"suite must name one suite, but {suite!r} names {len(suites)}")
    function = attack if callable(attack) else _StoredImages.from_array(name, attack)
    adapter = CustomAttack(name, function, _find_optional_keywords(name, function))
    declaration = Attack(
        (inspect.getdoc(function) or "a registered attack").partition("\n")[0],
        adapter.run,
        adapter.estimate_passes,
        settings=(),
        uses_surrogate=False,
        required_suite=suites[0].name if suites else None,
        supports_targets="target_labels" in adapter.keywords,
        revision=int(revision),
        fingerprint=compute_attack_fingerprint(function),
    )
    ATTACKS.pop(existing_name or name, None)
    ATTACKS[name] = declaration


def _find_optional_keywords(name: str, function: Callable[..., Any]) -> tuple[str, ...]:
    """Return those of OPTIONAL_KEYWORDS that `function` declares, and check that it can be called."""
    with wrap_input_errors(f"the attack {name} must take (model, images, labels, epsilon)"):
        signature = inspect.signature(function)
        keywords = tuple(keyword for keyword in OPTIONAL_KEYWORDS if keyword in signature.parameters)
        signature.bind("model", "images", "labels", "epsilon", **dict.fromkeys(keywords))
    return keywords


@dataclass(frozen=True)
class _StoredImages:
    """images that were computed elsewhere"""

    stored_images: Tensor

    @classmethod
    def from_array(cls, name: str, images: object) -> "_StoredImages":
        if not isinstance(images, Tensor | np.ndarray) or images.ndim != 4:
            actual = getattr(images, "shape", type(images).__name__)
            raise InputError(f"the attack {name} must be a function, or images (N, C, H, W), not {actual}")
        return cls(convert_to_tensor(images).clone())

    def __call__(
        self, model: object, images: Tensor, labels: Tensor, epsilon: float, *, image_ids: Tensor
    ) -> Tensor:
        if (last_id := int(image_ids.max())) >= len(self.stored_images):
            raise IndexError(
                f"it has {len(self.stored_images):,} images, but image {last_id} of the data set is evaluated"
            )
        return torch.index_select(self.stored_images, 0, image_ids.cpu())
