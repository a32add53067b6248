"""The state of the calling process that a new process needs in order to find the user's code."""

import hashlib
import io
import os
import pickle
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Self

import cloudpickle
import gymnasium as gym

from mountaincar_ppo.errors import InputError

MAIN_NAME_PATTERN = re.compile(r"\b__main__[.:](\w+)")
# Class attributes that change with line numbers or with use, and not with behavior.
IGNORED_ATTRIBUTES = {"__firstlineno__", "__dict__", "__weakref__", "__slotnames__", "_abc_impl"}


class ProcessState(NamedTuple):
    """The working directory, import path and environment variables of a process."""

    working_directory: Path
    import_path: list[str]
    env_variables: dict[str, str]

    @classmethod
    def capture(cls) -> Self:
        """Return the state of the current process."""
        return cls(Path.cwd(), list(sys.path), dict(os.environ))

    def apply(self) -> None:
        """Give the current process this state, with all GPUs hidden.

        Torch's Adam initializes CUDA even for CPU tensors, and CUDA fails in a fork after that.
        """
        os.chdir(self.working_directory)
        sys.path[:] = self.import_path
        sys.path_importer_cache.clear()  # It holds directory listings from before any edit.
        os.environ.clear()
        os.environ.update(self.env_variables, CUDA_VISIBLE_DEVICES="")


class Definitions(NamedTuple):
    """Objects that exist only in the calling script or notebook, pickled by value.

    These are an `EnvSpec` that it registered, and the classes and functions of its `__main__`.
    """

    pickled: bytes = pickle.dumps(({}, {}))
    env_checksums: Mapping[str, str] = {}
    training_checksums: Mapping[str, str] = {}

    @classmethod
    def capture(cls, env_id: str, class_specs: Iterable[Any] = ()) -> Self:
        """Collect the definitions that an environment and some wrappers or callbacks need.

        :param env_id: A Gymnasium id, or `module:Name`.
        :param class_specs: Entries of the `env_wrapper` and `callback` settings.
        :raises InputError: If a definition cannot be pickled.
        """
        name = env_id.removeprefix("__main__:")
        specs = {name: gym.registry[name]} if name in gym.registry else {}
        entry_point = specs[name].entry_point if specs else env_id
        env_objects = _find_main_objects(str([entry_point]))
        training_objects = _find_main_objects(str(list(class_specs)))
        try:
            return cls(
                ScriptPickler.dumps((specs, env_objects | training_objects)),
                _compute_checksums(specs | env_objects),
                _compute_checksums(training_objects),
            )
        except Exception as error:
            names = ", ".join([*(specs or env_objects), *training_objects])
            raise InputError(
                f"cannot send {names} to a worker process ({error}). Move the code to a module"
                " such as my_code.py, and name it as my_code:EnvId or my_code.ClassName"
            ) from error

    def load(self) -> None:
        """Make the definitions available in the current process."""
        specs, main_objects = pickle.loads(self.pickled)
        gym.registry.update(specs)
        vars(sys.modules["__main__"]).update(main_objects)


def _find_main_objects(text: str) -> dict[str, Any]:
    namespace = vars(sys.modules["__main__"])
    return {name: namespace[name] for name in MAIN_NAME_PATTERN.findall(text) if name in namespace}


def _compute_checksums(objects: Mapping[str, Any]) -> dict[str, str]:
    return {f"<{name}>": compute_object_checksum(value) for name, value in objects.items()}


def compute_object_checksum(value: object) -> str:
    """Return a checksum of `value`, which covers its code if it is pickled by value."""
    return hashlib.sha256(_ChecksumPickler.dumps(value)).hexdigest()[:16]


class ScriptPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler for functions that use a `lazy import` of the calling script."""

    @classmethod
    def dumps(cls, value: object) -> bytes:
        """Return the pickle of `value`."""
        buffer = io.BytesIO()
        cls(buffer).dump(value)
        return buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and value.__module__ == "__main__":
            _resolve_lazy_imports(value.__code__)
        return super().reducer_override(value)


def _resolve_lazy_imports(code: CodeType) -> None:
    for name in code.co_names:
        getattr(sys.modules["__main__"], name, None)  # Reading a lazy name imports it.
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _resolve_lazy_imports(constant)


class _ChecksumPickler(ScriptPickler):
    """A pickler that omits line numbers, cell names and cloudpickle's random class ids."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return tuple, ([value.co_code, value.co_consts, value.co_names],)
        if isinstance(value, type) and value.__module__ == "__main__":
            names = sorted(vars(value).keys() - IGNORED_ATTRIBUTES)
            return list, (), (value.__bases__, {name: vars(value)[name] for name in names})
        return super().reducer_override(value)
