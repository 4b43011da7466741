"""Maps dataclass attributes to stored keys, so that renaming an attribute cannot change a file."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple


class Key(NamedTuple):
    """A stored key, with the conversions between an attribute's value and its stored value."""

    name: str
    encode: Callable[[Any], Any] = deepcopy
    decode: Callable[[Any], Any] = deepcopy


class Schema[Record]:
    """The stored keys of `record_type` in file order, given as `attribute="stored key"` or as a `Key`."""

    def __init__(self, record_type: Callable[..., Record], /, **keys: str | Key) -> None:
        self._record_type = record_type
        self._keys = {attribute: Key(key) if isinstance(key, str) else key for attribute, key in keys.items()}
        self.attributes_by_key = {key.name: attribute for attribute, key in self._keys.items()}

    def encode(self, record: Record) -> dict[str, Any]:
        return {key.name: key.encode(getattr(record, attribute)) for attribute, key in self._keys.items()}

    def decode(self, stored: Mapping[str, Any]) -> Record:
        """Build a record. An unknown key raises KeyError; a missing key takes the attribute's default."""
        values = {self.attributes_by_key[name]: value for name, value in stored.items()}
        return self._record_type(**{name: self._keys[name].decode(value) for name, value in values.items()})

    def nest_record(self, name: str) -> Key:
        return Key(name, self.encode, self.decode)

    def nest_list(self, name: str) -> Key:
        return Key(name, lambda items: [*map(self.encode, items)], lambda items: [*map(self.decode, items)])


def omit_keys(stored: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name not in names}
