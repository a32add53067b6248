"""Serialization of callbacks, given as import paths or objects, for the worker processes."""

from typing import Any

from mountaincar_ppo.config.values import OBJECT_PREFIX
from mountaincar_ppo.errors import InputError
lazy from mountaincar_ppo.sb3.callback_pickling import pickle_callbacks


def serialize_callbacks(*arguments: Any) -> tuple[list[Any], bytes]:
    """Convert callbacks to the `callback` setting, and pickle those that are objects.

    :param arguments: Each is a callback, a list of callbacks, or None.
    :return: The setting, with a placeholder name for each object, and the pickled objects.
    :raises InputError: If an object cannot be pickled.
    """
    callbacks: list[Any] = []
    for entry in arguments:
        if isinstance(entry, list | tuple):
            callbacks += entry
        elif entry:
            callbacks.append(entry)
    names, objects = [], []
    for callback in callbacks:
        if hasattr(callback, "on_step") and not isinstance(callback, type):
            names.append(f"{OBJECT_PREFIX}{type(callback).__module__}.{type(callback).__name__}")
            objects.append(callback)
        else:
            names.append(callback)
    if not objects:
        return names, b""
    try:
        return names, pickle_callbacks(objects)
    except Exception as error:
        class_names = ", ".join(type(entry).__name__ for entry in objects)
        raise InputError(
            f"{class_names} cannot be copied to a worker ({error});"
            " pass the import path of a factory"
        ) from error
