"""The adapter for `--policy`: a function from one observation to one action."""

import re
import traceback
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from mountaincar_ppo.envs.global_rng import release_global_rng
from mountaincar_ppo.envs.import_utils import import_object
from mountaincar_ppo.envs.spaces import Spaces, create_action_space
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Array


class CustomPolicy:
    """Adapts a function to the `Policy` protocol, and validates its actions.

    The function gets each observation unflattened. Continuous actions are clipped to their bounds.

    :param function: The function, or its import path `module.function`.
    :param spaces: The spaces of the task.
    :raises InputError: If `function` cannot be imported, is a class or is not callable.
    """

    def __init__(self, function: Any, spaces: Spaces) -> None:
        if isinstance(function, str):
            self.name = function
            self._function = _import_function(function)
        else:
            self.name = getattr(function, "__name__", "policy")
            self._function = function
        self._spaces = spaces
        if isinstance(self._function, type):
            raise InputError(f"--policy {self.name} is a class; pass a function or an instance")
        if not callable(self._function):
            raise InputError(f"--policy {self.name} is not callable")

    def predict(
        self, observation: Array, state: Any = None, *, deterministic: bool = False
    ) -> tuple[Array, Any]:
        """Call the function on each row of `observation`. Return the actions and `state`."""
        release_global_rng()  # Its draws must not change the episodes.
        return np.array([self._compute_action(row) for row in observation]), state

    def _compute_action(self, observation: Array) -> Array:
        spaces = self._spaces
        argument = observation.copy()
        if spaces.source_space is not None:
            argument = gym.spaces.unflatten(spaces.source_space, argument)
        try:
            result = self._function(argument)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"--policy {self.name} raised {type(error).__name__}: {error!s:.300}"
                f" (at {Path(frame.filename).name}:{frame.lineno})"
            ) from error
        action = _convert_action(result, spaces)
        if action is None:
            low, high = spaces.action_low, spaces.action_high
            expected = f"an action in {create_action_space(low, high)}"
            if spaces.is_continuous:
                expected = f"a finite action of shape {low.shape}"
            raise InputError(f"--policy {self.name} returned {result!r:.80}; expected {expected}")
        return action


def _import_function(name: str) -> Any:
    if not re.fullmatch(r"\w+([.:]\w+)+", name) or re.search(r"\.py($|:)", name):
        raise InputError(
            f"--policy takes module.function, such as mine.rule for `rule` in mine.py, got {name!r}"
        )
    return import_object(name)


def _convert_action(value: Any, spaces: Spaces) -> Array | None:
    """Return `value` in the dtype of the action space, or None if it is not a valid action."""
    low, high = spaces.action_low, spaces.action_high
    try:
        array = np.array(value, float, ndmin=low.ndim)
    except TypeError, ValueError:
        return None
    if array.shape != low.shape or not np.isfinite(array).all():
        return None
    if spaces.is_continuous:
        return array.astype(low.dtype).clip(low, high)
    is_valid = (array == array.round().clip(low, high)).all()
    return array.astype(low.dtype) if is_valid else None
