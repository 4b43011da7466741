"""Maps class names and the numbers of class directories to a model's output indices."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from caabench.errors import InputError

_CIFAR10_CLASS_NAMES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
NUMERIC = "numeric"
CLASS_ORDERS = {
    NUMERIC: "the directory's number is the label",
    "text": "names sorted as text, as torchvision's ImageFolder does",
    "numeric-from-1": "the directory's number minus 1",
    "numeric-sorted": "names sorted as numbers, ignoring gaps",
    "text-from-0": "ImageFolder's order of all classes, numbered from 0 without padding",
    "text-from-1": "ImageFolder's order of all classes, numbered from 1 without padding",
}


def read_tiny_imagenet_ids() -> list[str]:
    return _read_tokens("tiny_imagenet_ids.txt")


def read_imagenet_ids() -> list[str]:
    return _read_tokens("imagenet_ids.txt")


def read_imagenet_subset() -> list[str]:
    """Return the paths of RobustBench's 5,000 validation images, relative to the validation directory."""
    wordnet_ids = read_imagenet_ids()
    pairs = (map(int, token.split(":")) for token in _read_tokens("imagenet_subset.txt"))
    return [f"{wordnet_ids[label]}/ILSVRC2012_val_{number:08}.JPEG" for label, number in pairs]


def _read_tokens(file_name: str) -> list[str]:
    lines = Path(__file__).with_name(file_name).read_text(encoding="utf-8").splitlines()
    return [token for line in lines if not line.startswith("#") for token in line.split()]


def get_benchmark_class_names(benchmark: str | None) -> list[str] | None:
    if benchmark == "cifar10":
        return list(_CIFAR10_CLASS_NAMES)
    if benchmark == "imagenet":
        return translate_wordnet_ids(read_imagenet_ids())
    if benchmark == "tiny-imagenet":
        return translate_wordnet_ids(read_tiny_imagenet_ids())
    return None


def translate_wordnet_ids(names: Sequence[str]) -> list[str]:
    """Replace each WordNet id of an ImageNet class with its English name."""
    if not are_wordnet_ids(names):
        return list(names)
    from torchvision.models import ResNet50_Weights

    english_names = dict(zip(read_imagenet_ids(), ResNet50_Weights.DEFAULT.meta["categories"], strict=True))
    return [english_names.get(name, name) for name in names]


def get_output_names(names: Sequence[str], class_count: int) -> list[str] | None:
    """Return the name of each output index under `map_class_names`, or None if some have no name."""
    known_names = _get_known_names(names, class_count) if are_known_names(names, class_count) else names
    return translate_wordnet_ids(known_names) if len(known_names) == class_count else None


def find_name_indices(names: Sequence[str], model_names: Sequence[str]) -> list[int] | None:
    """Return the index of each name in `model_names`, or None unless each matches a different, single one."""
    keys, model_keys = ([re.sub(r"[\s_-]+", " ", name).lower() for name in n] for n in (names, model_names))
    counts = Counter(model_keys)
    is_unique = len(set(keys)) == len(keys) and all(counts[key] == 1 for key in keys)
    return _find_indices(keys, model_keys) if is_unique else None


def are_known_names(names: Sequence[str], class_count: int) -> bool:
    """Return whether all `names` are classes of the named data set that has `class_count` classes."""
    return {name.lower() for name in names} <= set(_get_known_names(names, class_count))


def _get_known_names(names: Sequence[str], class_count: int) -> Sequence[str]:
    if are_wordnet_ids(names) and class_count in (200, 1000):
        return read_tiny_imagenet_ids() if class_count == 200 else read_imagenet_ids()
    return _CIFAR10_CLASS_NAMES if class_count == len(_CIFAR10_CLASS_NAMES) else ()


def are_wordnet_ids(names: Sequence[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", name) for name in names)


def are_cifar10_names(names: Sequence[str]) -> bool:
    return sorted(name.lower() for name in names) == list(_CIFAR10_CLASS_NAMES)


def map_class_names(names: Sequence[str], class_count: int, dataset_name: str, noun: str) -> list[int]:
    """Return the label of each name: its CIFAR-10, ImageNet or Tiny ImageNet class index, if all have one.

    Otherwise the label is its index in `names`. That requires `class_count` names, since a missing
    directory would shift the indices of all later classes.
    """
    lowercase_names = [name.lower() for name in names]
    known_names = _get_known_names(names, class_count)
    if are_known_names(names, class_count):
        return [known_names.index(name) for name in lowercase_names]
    if len(names) == class_count:
        return list(range(class_count))
    unknown_name_detail = (
        f" ({min(set(lowercase_names) - set(known_names))} is not one of its classes)"
        if set(lowercase_names) & set(known_names)
        else ""
    )
    raise InputError(
        f"{dataset_name} has {len(names)} {noun}, but the model has {class_count} classes"
        f"{unknown_name_detail}, so their labels are unknown. Name each class by its index, "
        "or add empty directories for the missing classes"
    )


def are_numbered(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


def map_numbered_names(names: Sequence[str], class_order: str, class_count: int) -> list[int] | None:
    """Return the label of each name, or None if `class_order` has no label for one of them."""
    numbers = [int(name) for name in names]
    first_number = int(class_order.endswith("from-1"))
    if class_order in (NUMERIC, "numeric-from-1"):
        return [number - first_number for number in numbers] if min(numbers) >= first_number else None
    if class_order == "text":
        return _find_indices(names, sorted(names))
    if class_order == "numeric-sorted":
        return _find_indices(numbers, sorted(set(numbers)))
    return _find_indices(numbers, sorted(range(first_number, first_number + class_count), key=str))


def count_numbered_classes(names: Sequence[str], class_order: str) -> int:
    """Return the class count that the numeric directory `names` imply under `class_order`."""
    if class_order in ("text", "numeric-sorted"):
        return len(names)
    return max(map(int, names)) + (not class_order.endswith("from-1"))


def _find_indices[T](items: Sequence[T], ordered_items: Sequence[T]) -> list[int] | None:
    indices = {item: index for index, item in enumerate(ordered_items)}
    return [indices[item] for item in items] if indices.keys() >= set(items) else None
