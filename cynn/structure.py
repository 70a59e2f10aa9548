"""The form in which a network takes or returns its arrays: one, a list, or a dict."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cynn import tables


class Structure(NamedTuple):
    """`length` is None for a single array, and `keys` is None unless it is a dict."""

    length: int | None = None
    keys: tuple[str, ...] | None = None

    @classmethod
    def from_value(cls, value: object) -> Structure:
        if isinstance(value, Mapping):
            return cls(len(value), tuple(value))
        return cls(len(value)) if isinstance(value, list | tuple) else cls()

    @property
    def leaf_count(self) -> int:
        return 1 if self.length is None else self.length

    def name_leaves(self, name: str) -> list[str]:
        """Return how messages refer to each array of the argument `name`."""
        if self.length is None:
            return [name]
        return [f"{name}[{key!r}]" for key in self.keys or range(self.length)]

    def flatten(self, value: Any, name: str) -> list[Any]:
        """Return the arrays of the argument `name` in order, or raise ValueError."""
        if self.length is None:
            return [value]
        if self.keys is None:
            if not isinstance(value, list | tuple) or len(value) != self.length:
                raise ValueError(
                    f"{name} must be a list of {self.length} arrays, got {_describe(value)}"
                )
            return list(value)
        if isinstance(value, (dict, Mapping)):  # the test for dict is much faster
            leaves = [value[key] for key in self.keys if key in value]
            if len(leaves) == self.length:
                return leaves
        elif tables.get_column_names(value):
            return [tables.read_array(value, name, (key,))[..., 0] for key in self.keys]
        raise ValueError(
            f"{name} must be a dict with the keys {list(self.keys)}, got {_describe(value)}"
        )

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        if self.length is None:
            return leaves[0]
        return list(leaves) if self.keys is None else dict(zip(self.keys, leaves, strict=True))


SINGLE = Structure()


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    length = f" of length {len(value)}" if isinstance(value, list | tuple) else ""
    return f"{type(value).__name__}{length}"
