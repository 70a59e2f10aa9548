from collections.abc import Hashable, MutableMapping
from typing import Any, Self, final

from numpy.typing import NDArray
from typing_extensions import disjoint_base

@disjoint_base
class CacheEntry: ...

@final
class Executor:
    nbytes: int
    shared_arrays: MutableMapping[Hashable, NDArray[Any]]
    def __new__(cls, shared_arrays: MutableMapping[Hashable, Any] | None = None) -> Self: ...
    def __len__(self) -> int: ...
