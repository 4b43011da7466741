"""A set of image indices as a bit mask, and as the text of a leaderboard's `image_indices` column."""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import lru_cache

MIN_OVERLAP = 0.9
"""The fraction of the smaller image set that the larger one must contain for comparable results."""
_MAX_LISTED_RANGES = 8
MAX_INDEX = 10**8
_MASK_PREFIX = "mask:"


def encode_image_set(ranges: Sequence[Sequence[int]]) -> str:
    """Encode half-open `ranges` as `0..499 600..699` or, if there are many, as a compressed bit mask."""
    if len(ranges) <= _MAX_LISTED_RANGES:
        return " ".join(f"{start}..{stop - 1}" for start, stop in ranges)
    mask = _build_mask(ranges)
    return (
        _MASK_PREFIX + b64encode(zlib.compress(mask.to_bytes(mask.bit_length() // 8 + 1, "little"))).decode()
    )


@lru_cache(256)
def decode_image_set(text: str) -> int:
    """Return the mask in which bit i is set if image i is in the set."""
    if text.startswith(_MASK_PREFIX):
        decompressor = zlib.decompressobj()
        data = decompressor.decompress(b64decode(text.removeprefix(_MASK_PREFIX)), MAX_INDEX // 8 + 2)
        if not decompressor.eof or not any(data):
            raise ValueError("the mask is empty, truncated or too large")
        return int.from_bytes(data, "little")
    ranges = []
    for part in text.split():
        match = re.fullmatch(r"(\d+)\.\.(\d+)", part)
        if match is None or not int(match[1]) <= int(match[2]) <= MAX_INDEX:
            raise ValueError(f"expected FIRST..LAST with FIRST <= LAST <= {MAX_INDEX:,}, not {part!r}")
        ranges.append((int(match[1]), int(match[2]) + 1))
    return _build_mask(ranges)


def describe_image_set(text: str) -> str:
    return f"a sample of {decode_image_set(text).bit_count():,}" if text.startswith(_MASK_PREFIX) else text


def find_overlap_conflict(first: str, second: str) -> str | None:
    """Describe the two encoded sets if they overlap by less than `MIN_OVERLAP`."""
    first_mask, second_mask = decode_image_set(first), decode_image_set(second)
    shared_count = (first_mask & second_mask).bit_count()
    if shared_count >= MIN_OVERLAP * min(first_mask.bit_count(), second_mask.bit_count()):
        return None
    return f"{describe_image_set(first)} and {describe_image_set(second)}, with {shared_count:,} in common"


def _build_mask(ranges: Sequence[Sequence[int]]) -> int:
    mask = 0
    for start, stop in ranges:
        mask |= (1 << stop) - (1 << start)
    return mask
