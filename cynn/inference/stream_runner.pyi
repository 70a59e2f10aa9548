from typing import Self, final

from cynn.layers.predictor import Predictor, Signature

@final
class StreamRunner:
    def __new__(cls, predictor: Predictor, signature: Signature, block_steps: int) -> Self: ...
