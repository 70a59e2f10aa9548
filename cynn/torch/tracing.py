"""Run a module's `forward` under torch.fx, and convert each operation as it is called.

Converting at once, and not from a finished fx graph, gives `forward` real ranks and sizes, so it
may branch and loop on them.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn
from unittest import mock

from cynn.extras import require
from cynn.torch.graph import Graph, Size, Symbol, Unavailable, require_known
from cynn.torch.parameters import torch
from cynn.torch.rules import FUNCTION_RULES, MODULE_RULES, arithmetic, shapes
from cynn.torch.rules.arithmetic import Indices, as_symbol, create_constant, is_variable

fx = require("torch.fx", "torch")
map_aggregate = fx.node.map_aggregate

_KEYWORD_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
_FILL_VALUES = {"zeros": 0, "ones": 1}


class Proxy(fx.Proxy):  # type: ignore[misc, name-defined]
    """Stands for `converted`: a `Symbol`, a parameter, a `Size`, `Indices` or `Unavailable`."""

    def __init__(self, tracer: Tracer, converted: Any, aliases: list[Proxy] | None = None) -> None:
        super().__init__(tracer.graph.placeholder("value"), tracer)
        self.converted = converted
        self.aliases = [] if aliases is None else aliases  # PyTorch may give them one storage
        self.aliases.append(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "dtype", "device", "is_cuda", "T", "mT", "data"):
            return self.tracer.create_proxy("call_method", name, (self,), {})
        if name.startswith("__") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if not callable(getattr(torch.Tensor, name)):
            raise ValueError(f"the tensor attribute {name} cannot be traced")
        return lambda *args, **kwargs: self.tracer.create_proxy(
            "call_method", name, (self, *args), kwargs
        )

    def __bool__(self) -> NoReturn:
        require_known([self.converted] if isinstance(self.converted, Size) else [])
        raise ValueError("forward branches on the value of a tensor")

    __index__ = __float__ = __bool__

    def __len__(self) -> int:
        if isinstance(size := self.size(0), Proxy) and size.converted is Size.BATCH:
            raise ValueError("len(x) cannot be traced: use x.size(0)")
        return int(size)

    def __iter__(self) -> Iterator[Proxy]:
        yield from self.unbind(0)

    def __iadd__(self, other: Any) -> Any:
        return self.add_(other)

    def __isub__(self, other: Any) -> Any:
        return self.sub_(other)

    def __imul__(self, other: Any) -> Any:
        return self.mul_(other)

    def __itruediv__(self, other: Any) -> Any:
        return self.div_(other)

    def __ipow__(self, other: Any) -> Any:
        return self.pow_(other)


class _Root(torch.nn.Module):  # type: ignore[misc, name-defined]
    """Lets fx trace a call with any arguments and any result."""

    def __init__(self, module: Any, call: Callable[[], None]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self) -> None:
        self.call()


def _reject_custom_function(function: type, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(f"it calls {function.__name__}, a custom autograd.Function")


def _patch_custom_functions(patches: ExitStack) -> None:
    """Make each `autograd.Function` raise, because no rule would notice its backward."""
    replacement: Any = classmethod(_reject_custom_function)
    patches.enter_context(mock.patch.object(torch.autograd.Function, "apply", replacement))
    # An alias of `apply` that was bound before the trace still looks up `forward`.
    for function in torch.autograd.Function.__subclasses__():
        if not _is_builtin(function):
            patches.enter_context(mock.patch.object(function, "forward", replacement))


def _list_leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return leaves


class Tracer(fx.Tracer):  # type: ignore[misc, name-defined]
    """Converts one call of a module into `result`.

    Parameters
    ----------
    result : Graph
    dtype : torch.dtype
        The module's floating-point type.
    train_modes : mapping of torch.nn.Module to bool
        Each module's mode, as the caller left it.
    """

    def __init__(self, result: Graph, dtype: Any, train_modes: Mapping[Any, bool]) -> None:
        super().__init__(autowrap_modules=())
        self.result, self.dtype, self.train_modes = result, dtype, train_modes
        self.location: list[str] = []  # the calls in progress; an error leaves them here
        self.operation_count = 0
        self.input_dtypes: dict[Symbol, Any] = {}
        self.reads_rank = self._is_converting = False

    def trace_call(self, module: Any, call: Callable[[list[Proxy]], Any]) -> Any:
        """Return what `call` returns for the graph's inputs, with a `Symbol` for each tensor."""
        results = []
        inputs = self.result.inputs
        root = _Root(module, lambda: results.append(call([Proxy(self, x) for x in inputs])))
        with ExitStack() as patches:
            _patch_custom_functions(patches)
            self.trace(root)
        return map_aggregate(results[0], self.unwrap)

    def unwrap(self, value: Any) -> Any:
        if not isinstance(value, Proxy):
            return value
        if value.tracer is not self:
            raise ValueError("forward keeps a tensor from one call to the next")
        if isinstance(value.converted, Unavailable):
            raise ValueError(value.converted.reason)
        return value.converted

    def _wrap(self, value: Any, aliases: list[Proxy] | None) -> Any:
        if isinstance(value, Symbol | Size | Indices | Unavailable):
            return Proxy(self, value, aliases if isinstance(value, Symbol) else None)
        if type(value) is tuple:
            return tuple(self._wrap(entry, aliases) for entry in value)
        return value

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        is_traced = is_variable(attr_val) and not self._is_converting
        return Proxy(self, attr_val) if is_traced else attr_val

    def call_module(self, m: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.location.append(f"{self.path_of_module(m)} ({type(m).__name__})")
        outer_mode, self.result.train_mode = self.result.train_mode, self.train_modes[m]
        if type(m) in MODULE_RULES:
            if "input" in kwargs:
                args = (kwargs.pop("input"), *args)
            args, kwargs = map_aggregate((args, kwargs), self.unwrap)
            result = self._wrap(self._run_rule(MODULE_RULES[type(m)], (m, *args), kwargs), None)
        else:
            result = forward(*args, **kwargs)
        self.result.train_mode = outer_mode
        self.location.pop()
        return result

    def _run_rule(self, rule: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            raise ValueError("it runs under no_grad or in a custom autograd.Function")
        self.operation_count += 1
        self._is_converting = True
        try:
            return rule(*args, **kwargs)
        finally:
            self._is_converting = False

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, **_: Any) -> Any:
        name = target if isinstance(target, str) else target.__name__
        self.location.append(name)
        if kind == "call_function" and not _is_builtin(target):
            raise ValueError("it is not one of PyTorch's own functions")
        kwargs = {_KEYWORD_ALIASES.get(key, key): value for key, value in kwargs.items()}
        if "input" in kwargs:
            args = (kwargs.pop("input"), *args)
        is_in_place = kwargs.pop("inplace", False) or name[-1] == "_" != name[-2]
        name = name.strip("_")
        values, options = map_aggregate((tuple(args), kwargs), self.unwrap)
        value = self._convert(name, list(values), dict(options))
        source = args[0] if args and isinstance(args[0], Proxy) else None
        if is_in_place:
            result = self._assign(source, value)
        else:
            is_view = name in shapes.VIEW_RULES or name in arithmetic.VIEW_RULES
            shares_storage = source is not None and (is_view or value is source.converted)
            result = self._wrap(value, source.aliases if shares_storage else None)  # type: ignore[union-attr]
        self.location.pop()
        return result

    def _assign(self, target: Proxy | None, value: Any) -> Proxy:
        if target is None or not isinstance(previous := target.converted, Symbol):
            raise ValueError("it changes a parameter or a constant in place")
        stale = Unavailable("it reads a tensor that was changed in place through another view")
        for alias in target.aliases if value is not previous else ():
            alias.converted = value if alias.converted is previous else stale
        return target

    def _convert(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else None
        if isinstance(x, Symbol | torch.Tensor):
            match name:
                case "size" | "shape":
                    dims = [*args[1:], *kwargs.values()]
                    return x.shape[dims[0]] if dims else tuple(x.shape)
                case "dim" | "ndim":
                    self.reads_rank = True
                    return x.ndim
                case "dtype":
                    return self.input_dtypes.get(x, self.dtype)
                case "device":
                    return torch.device("cpu")
                case "is_cuda":
                    return False
        if name in _FILL_VALUES:
            sizes = kwargs.get("size") or shapes.unpack_sizes(args)
            return create_constant(self.result, sizes, _FILL_VALUES[name], kwargs.get("dtype"))
        leaves = _list_leaves((args, kwargs))
        if not any(isinstance(leaf, Symbol | torch.Tensor) for leaf in leaves):
            if name in ("eq", "ne") and leaves == [Size.BATCH] * 2:
                return name == "eq"
            require_known(leaves)
        if name not in FUNCTION_RULES:
            raise ValueError("cynn has no such operation")
        if isinstance(x, Indices) and name != "embedding":
            raise ValueError("a tensor that was cast to integers can only index an embedding")
        if not any(isinstance(leaf, Symbol | Indices) for leaf in leaves):
            args[0] = self._promote_to_symbol(x)
        return self._run_rule(FUNCTION_RULES[name], args, kwargs)

    def _promote_to_symbol(self, value: Any) -> Any:
        """Make the first argument of a call on parameters and constants a `Symbol`."""
        if isinstance(value, tuple | list):
            return [as_symbol(self.result, entry) for entry in value]
        return as_symbol(self.result, value)


def _is_builtin(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module == operator.add.__module__ or module.partition(".")[0] == "torch"
