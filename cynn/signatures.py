"""Constructor signatures for compiled classes, which `inspect` and `help` cannot otherwise see."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from inspect import Parameter, Signature, isfunction
from typing import Any


def _parse_signature(line: str) -> Signature:
    """`line` is what Cython embeds in a class's docstring. Annotations stay text."""
    function = ast.parse(f"def {line}: ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    args = function.args
    defaults = [*[None] * (len(args.args) - len(args.defaults)), *args.defaults]
    groups: list[tuple[Any, Sequence[ast.arg | None], Sequence[ast.expr | None]]] = [
        (Parameter.POSITIONAL_OR_KEYWORD, args.args, defaults),
        (Parameter.VAR_POSITIONAL, [args.vararg], [None]),
        (Parameter.KEYWORD_ONLY, args.kwonlyargs, args.kw_defaults),
    ]
    return Signature(
        [
            Parameter(
                arg.arg,
                kind,
                default=ast.literal_eval(default) if default else Parameter.empty,
                annotation=ast.unparse(arg.annotation) if arg.annotation else Parameter.empty,
            )
            for kind, arguments, values in groups
            for arg, default in zip(arguments, values, strict=True)
            if arg
        ]
    )


class ConstructorSignature:
    """A class's `__signature__`. It is None for instances, and for constructors in Python."""

    def __get__(self, instance: object, owner: type) -> Signature | None:
        definer = next(kind for kind in owner.__mro__ if "__init__" in vars(kind))
        line = (definer.__doc__ or "").partition("\n")[0]
        if instance is None and not isfunction(vars(definer)["__init__"]):
            with suppress(SyntaxError, ValueError):  # an extension built without signatures
                return _parse_signature(line)
        return None
