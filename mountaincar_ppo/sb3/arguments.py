"""Conversion of JSON settings to the arguments of an SB3 algorithm's constructor."""

import inspect
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from mountaincar_ppo.config.algorithms import ALGORITHMS, is_class_key
from mountaincar_ppo.config.values import Schedule
from mountaincar_ppo.envs.import_utils import import_object
from mountaincar_ppo.errors import InputError, create_unknown_name_error

# A run sets these itself.
RESERVED_ARGUMENTS = {"env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model"}
NOISE_CLASSES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
FLAT_POLICY_KEYS = ("net_arch", "activation_fn", "log_std_init")
ACTIVATION_NAMES = {"tanh": "Tanh", "relu": "ReLU"}


def find_base_algorithm(class_name: str) -> str:
    """Return the `--algo` name of the nearest SB3 class that a custom algorithm derives from.

    :param class_name: The import path of the custom class.
    :raises InputError: If it is not a subclass of a supported algorithm.
    """
    names = {
        resolve_name(algorithm.sb3_class): name
        for name, algorithm in ALGORITHMS.items()
        if not algorithm.is_inhouse
    }
    for base in getattr(import_object(class_name), "__mro__", ()):
        if base in names:
            return names[base]
    supported = ", ".join(base.__name__ for base in names)
    raise InputError(f"--algo {class_name} should be a subclass of one of {supported}")


def get_algorithm_class(algo: str, class_name: str | None) -> type[BaseAlgorithm]:
    """Return SB3's class for `algo`, or its custom subclass `class_name`."""
    if class_name and (base := find_base_algorithm(class_name)) != algo:
        raise InputError(f"algo_class {class_name} is a subclass of {base}, not of {algo}")
    algorithm_class: type[BaseAlgorithm] = import_object(class_name or ALGORITHMS[algo].sb3_class)
    return algorithm_class


def get_default_arguments(algorithm_class: type) -> dict[str, Any]:
    """Return the constructor's parameters and defaults, following `**kwargs` to the base class."""
    defaults: dict[str, Any] = {}
    for base in algorithm_class.__mro__:
        parameters = inspect.signature(base).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        defaults = {each.name: each.default for each in named} | defaults
        if all(each.kind != each.VAR_KEYWORD for each in parameters):
            break
    return {name: value for name, value in defaults.items() if name not in RESERVED_ARGUMENTS}


def convert_arguments(
    values: Mapping[str, Any], algorithm_class: type, vec_env: VecEnv
) -> dict[str, Any]:
    """Convert settings as RL Zoo does: schedules, classes, tuples and action noise.

    :param values: The settings that go to the constructor.
    :param algorithm_class: The algorithm.
    :param vec_env: The environment, whose action space sizes the noise.
    :return: The keyword arguments.
    :raises InputError: If the constructor has no such argument, or a number is of another type.
    """
    defaults = get_default_arguments(algorithm_class)
    remaining = dict(values)
    kwargs: dict[str, Any] = {}
    if "action_noise" in defaults and "noise_type" in remaining:
        noise_type, std = remaining.pop("noise_type"), remaining.pop("noise_std", 0.1)
        if noise_type not in NOISE_CLASSES:
            raise create_unknown_name_error("noise_type", noise_type, NOISE_CLASSES)
        zeros = np.zeros(vec_env.action_space.shape or ())
        kwargs["action_noise"] = NOISE_CLASSES[noise_type](zeros, zeros + std)
    for key, value in remaining.items():
        if key not in defaults:
            raise create_unknown_name_error(f"{algorithm_class.__name__} setting", key, defaults)
        kwargs[key] = _convert_argument(key, value, defaults[key])
    return kwargs


def import_classes(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each import path under `activation_fn` or a `*_class` key with its class."""
    return {key: _import_if_class(key, value) for key, value in kwargs.items()}


def convert_schedule(schedule: Schedule) -> float | LinearSchedule:
    """Return a constant, or SB3's linear schedule to 0."""
    return LinearSchedule(schedule.start, 0.0, 1.0) if schedule.is_linear else schedule.start


def _convert_argument(key: str, value: Any, default: Any) -> Any:
    if isinstance(value, str) and value.startswith("lin_"):
        return convert_schedule(Schedule.parse(value))
    if key == "train_freq" and isinstance(value, list):
        return tuple(value)
    if isinstance(default, int | float) and not isinstance(value, int | float):
        raise InputError(f"{key} should be of type {type(default).__name__}, got {value!r:.60}")
    if isinstance(default, int) and isinstance(value, float) and value.is_integer():
        return int(value)  # YAML reads 1e5 as a float.
    return _import_if_class(key, value)


def _import_if_class(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return import_classes(value)
    if not (is_class_key(key) and isinstance(value, str)):
        return value
    name = value.removeprefix("nn.")
    if name.isidentifier():  # Never a top-level module, which would run without trust.
        name = f"torch.nn.{ACTIVATION_NAMES.get(name, name)}"
    if not isinstance(imported := import_object(name), type):
        raise InputError(f"{key} should name a class, got {value!r}")
    return imported
