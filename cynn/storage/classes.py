"""The names by which a file refers to classes."""

from collections.abc import Iterable

from cynn.state import CODECS, find_codec


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("cynn.")


def get_class_name(cls: type) -> str:
    return f"cynn.{cls.__name__}" if is_built_in(cls) else cls.__name__


def index_classes(user_classes: Iterable[type]) -> dict[str, type]:
    """Return the built-in classes that are already imported, and `user_classes`, by name."""
    built_in_classes: list[type] = [codec.base_class for codec in CODECS]
    for cls in built_in_classes:  # grows during the iteration
        built_in_classes += filter(is_built_in, cls.__subclasses__())
    classes = {get_class_name(cls): cls for cls in built_in_classes}
    for cls in user_classes:
        is_savable = isinstance(cls, type) and find_codec(cls) is not None
        if is_savable and classes.setdefault(get_class_name(cls), cls) is not cls:
            raise ValueError(f"two different classes are named {cls.__name__}")
    return classes
