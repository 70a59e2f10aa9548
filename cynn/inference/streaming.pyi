from typing import Self, final

from cynn.engine.executor import Executor
from cynn.inference.snapshot import Snapshot

@final
class StreamState:
    def __init__(self) -> None: ...
    def reset(self) -> None: ...

@final
class Streamer:
    def __new__(cls, snapshot: Snapshot, executor: Executor) -> Self: ...
