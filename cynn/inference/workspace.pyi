from typing import Self, final

from cynn.engine.executor import CacheEntry
from cynn.layers.predictor import Predictor, Signature

@final
class Workspace(CacheEntry):
    def __new__(
        cls,
        predictor: Predictor,
        signature: Signature,
        rows: int,
        threads: int = 1,
        is_stream: bool = False,
    ) -> Self: ...
    @property
    def address(self) -> int: ...
