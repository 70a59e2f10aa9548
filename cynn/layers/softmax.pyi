from typing import final

from typing_extensions import disjoint_base

from cynn.layers.base import Layer

@disjoint_base
class Normalizing(Layer): ...

@final
class Softmax(Normalizing): ...

@final
class LogSoftmax(Normalizing): ...
