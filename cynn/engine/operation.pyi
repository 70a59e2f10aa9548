from typing import final

from typing_extensions import disjoint_base

from cynn.engine.parameter import Parameter
from cynn.engine.requirements import OpContext, Requirements

class Layout1: ...

@disjoint_base
class KernelContext: ...

@final
class Context32(KernelContext): ...

@final
class Context64(KernelContext): ...

@disjoint_base
class Operation:
    def _get_requirements(self, op_context: OpContext) -> Requirements: ...
    def _get_parameters(self) -> tuple[Parameter, ...]: ...

@final
class Sum(Operation): ...

@final
class Copy(Operation): ...
