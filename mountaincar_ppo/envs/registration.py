"""Environment ids for classes and factories that are not registered with Gymnasium."""

import re
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from mountaincar_ppo.envs.caller_context import compute_object_checksum
from mountaincar_ppo.errors import InputError, format_error
from wrappers.types import Env

CHECKSUM_LENGTH = 8

type EnvSource = str | Callable[..., Env]


def resolve_env_id(env: EnvSource) -> str:
    """Return the id of an environment that is given as an id, a class or a factory.

    A module's class or function gets the id `module:Name`. Any other callable, such as a lambda, is
    registered in this process under its name and checksum, so that different ones are kept apart.

    :param env: An id, `module:Name`, or a callable that returns a new environment.
    :return: An id that `Definitions` can make available to a worker process.
    :raises InputError: If `env` is an instance, is not callable, or cannot be pickled.
    """
    if isinstance(env, str):
        return env
    require_env_factory(env, "env")
    name = getattr(env, "__qualname__", "")
    env_id = f"{getattr(env, '__module__', '')}:{name}"
    if find_module_attribute(env_id) is env:
        return env_id
    try:
        checksum = compute_object_checksum(env)[:CHECKSUM_LENGTH]
    except Exception as error:
        raise InputError(
            f"cannot send env={env!r:.80} to a worker process ({format_error(error):.200}). Create"
            " open files and connections inside the factory"
        ) from error
    short_name = re.sub(r"\W", "", getattr(env, "__name__", type(env).__name__))
    env_id = f"{short_name}_{checksum}"
    gym.registry[env_id] = EnvSpec(env_id, env)
    return env_id


def require_env_factory(value: object, name: str) -> None:
    """Raise `InputError`, naming `name`, unless `value` can be called to create an environment."""
    if isinstance(value, gym.Env):
        raise InputError(
            f"{name} is an instance of {type(value.unwrapped).__name__}, but each run creates its"
            " own instances. Pass its id, its class, or a function that returns a new instance"
        )
    if not callable(value):
        raise InputError(
            f"{name} must be an environment id, a class, or a function that returns a new"
            f" environment, got {value!r:.80}"
        )


def find_module_attribute(env_id: str) -> Any:
    """Return the object that `module:Name` names, or None. This imports nothing."""
    module, _, name = env_id.rpartition(":")
    try:
        return attrgetter(name)(sys.modules[module])
    except KeyError, AttributeError:
        return None


def get_env_spec(env_id: str) -> EnvSpec:
    """Return the spec of a registered id, class or factory. Its module must be imported."""
    name = env_id.rpartition(":")[2]
    if name not in gym.registry and (factory := find_module_attribute(env_id)):
        return EnvSpec(env_id, factory)
    return gym.spec(name)
