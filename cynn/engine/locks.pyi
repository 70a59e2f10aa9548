from collections.abc import Iterable
from typing import Self, final

from typing_extensions import disjoint_base

IN_USE: str

@disjoint_base
class LockFlag: ...

@final
class TryLock:
    def __new__(cls, flags: Iterable[LockFlag]) -> Self: ...
    @property
    def is_held(self) -> bool: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
