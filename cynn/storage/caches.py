"""Tell an object's caches from its state, by liveness analysis of its methods' bytecode.

An attribute is a cache if a call assigns it before any read, as in ``self.x = x``. It is state if
some path reads it first, as in ``self.count += 1`` or ``if self.mean is None: self.mean = ...``.
When in doubt it is state, which costs only file size.
"""

import dis
import inspect
from collections.abc import Iterable
from types import CodeType

_NO_FALLTHROUGH = {"RETURN_VALUE", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"}


def is_cache(cls: type, attribute: str, method_names: Iterable[str]) -> bool:
    """Whether calling the methods in order assigns `attribute` before it can be read."""
    for method_name in method_names:
        code_objects = _find_reachable_code(cls, method_name)
        if any(_reads_before_assignment(code, attribute) for code in code_objects):
            return False
        if any(_assigns(code, attribute) for code in code_objects):
            return True
    return False


def _find_reachable_code(cls: type, method_name: str) -> list[CodeType]:
    """Return the code of a method, and of the methods, properties and closures that it names."""
    names, code_objects = {method_name}, _find_definitions(cls, method_name)
    for code in code_objects:  # grows during the iteration
        code_objects += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in set(code.co_names) - names:
            names.add(name)
            code_objects += _find_definitions(cls, name)
    return code_objects


def _find_definitions(cls: type, name: str) -> list[CodeType]:
    members = [vars(base).get(name) for base in cls.__mro__]
    functions = [member.fget if isinstance(member, property) else member for member in members]
    return [inspect.unwrap(item).__code__ for item in functions if inspect.isfunction(item)]


def _assigns(code: CodeType, attribute: str) -> bool:
    return any(
        instruction.opname == "STORE_ATTR" and instruction.argval == attribute
        for instruction in dis.get_instructions(code)
    )


def _reads_before_assignment(code: CodeType, attribute: str) -> bool:
    instructions = list(dis.get_instructions(code))
    indices = {instruction.offset: index for index, instruction in enumerate(instructions)}
    pending, visited = [0], set()
    while pending:
        index = pending.pop()
        if index in visited or index == len(instructions):
            continue
        visited.add(index)
        instruction = instructions[index]
        if isinstance(instruction.argval, str) and instruction.argval == attribute:
            if instruction.opname in ("LOAD_ATTR", "LOAD_CONST"):  # a constant: getattr, hasattr
                return True
            if instruction.opname == "STORE_ATTR":
                continue
        if instruction.jump_target is not None:
            pending.append(indices[instruction.jump_target])
        if instruction.opname not in _NO_FALLTHROUGH:
            pending.append(index + 1)
    return False
