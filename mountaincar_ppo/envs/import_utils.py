"""Import and instantiation of the classes that the settings name."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym

from mountaincar_ppo.envs.registration import find_module_attribute, require_env_factory
from mountaincar_ppo.errors import InputError, create_unknown_name_error, format_error

RUN_PLACEHOLDER = "{run}"


def import_object(name: str) -> Any:
    """Import the module or attribute with the dotted `name`, or raise `InputError`."""
    # An installed command does not have the working directory on its import path.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return resolve_name(name)
    except AttributeError as error:
        if name.endswith(f".{error.name}"):
            public_names = [member for member in dir(error.obj) if not member.startswith("_")]
            raise InputError(
                f"{name}: {create_unknown_name_error('name', error.name, public_names)}"
            ) from None
        raise InputError(f"cannot import {name}: {format_error(error)}") from error
    except Exception as error:
        raise InputError(f"cannot import {name}: {format_error(error)}") from error


def require_registered(env_id: str) -> None:
    """Import the module of `module:Name`. Raise `InputError` unless that names an environment.

    `Name` is a registered id, or else a class or factory in that module.
    """
    module, _, name = env_id.rpartition(":")
    if module:
        import_object(module)
    if name in gym.registry:
        return
    if (factory := find_module_attribute(env_id)) is not None:
        require_env_factory(factory, env_id)
    elif module == "__main__":
        raise InputError(f"{env_id} exists only in the script or notebook that defines {name}")
    else:
        members = vars(sys.modules[module]) if module in sys.modules else {}
        factory_names = [key for key, value in members.items() if callable(value)]
        raise create_unknown_name_error("environment", name, [*gym.registry, *factory_names])


def iter_class_specs(
    class_specs: Sequence[Any], run_directory: Path
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the import name and the keyword arguments of each class in a setting.

    >>> list(iter_class_specs(["my.Plain", {"my.Log": {"path": "{run}/log"}}], Path("out")))
    [('my.Plain', {}), ('my.Log', {'path': 'out/log'})]
    """
    for spec in class_specs:
        if isinstance(spec, str):
            yield spec, {}
        else:
            for name, kwargs in spec.items():
                yield name, _substitute_run_directory(kwargs, run_directory)


def _substitute_run_directory(value: Any, run_directory: Path) -> Any:
    """Return a copy of `value` with `{run}` replaced. Mutating it leaves the settings intact."""
    if isinstance(value, dict):
        return {key: _substitute_run_directory(item, run_directory) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute_run_directory(item, run_directory) for item in value]
    if isinstance(value, str):
        return value.replace(RUN_PLACEHOLDER, str(run_directory))
    return value


def create_instance(name: str, kwargs: Mapping[str, Any], *args: Any, expected_type: type) -> Any:
    """Import a class or factory function, and call it.

    :param name: Its import name.
    :param kwargs: Its keyword arguments.
    :param args: Its positional arguments.
    :param expected_type: The required type of the result.
    :return: The new instance.
    :raises InputError: If the import or the call fails, or the result has another type.
    """
    factory = import_object(name)
    try:
        instance = factory(*args, **kwargs)
    except Exception as error:
        raise InputError(f"{name} could not be built: {type(error).__name__}: {error}") from error
    if not isinstance(instance, expected_type):
        raise InputError(
            f"{name} must return a {expected_type.__name__}, got {type(instance).__name__}"
        )
    return instance
