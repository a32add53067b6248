"""Validation of observation and action spaces, and action rescaling."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from mountaincar_ppo.envs.observations import (
    Space,
    decode_space,
    describe_inputs,
    encode_space,
    find_observation_space_error,
    get_source_space,
)
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Array, Arrays
from wrappers import EpisodeReplay
from wrappers.types import Env, StepResult, Wrapper

# An action bound of this magnitude is taken to stand for infinity, which SB3 does not accept.
HUGE_BOUND = 1e6
OBSERVATION_SPACE_KEY = "observation_space"  # in a model whose observations are flattened


class Spaces(NamedTuple):
    """The observation size and the inclusive action bounds of an environment.

    The bounds have the shape of an action. Their dtype is float for a `Box`, int64 for `Discrete`
    and `MultiDiscrete`, and int8 for `MultiBinary`, so they determine the action space.
    """

    n_observations: int
    action_low: Array
    action_high: Array
    source_space: Space | None = None  # the observation space before flattening, if it needed that

    def describe_inputs(self) -> list[str]:
        """Return the order in which the members of an observation enter the network."""
        if self.source_space is None:
            return describe_inputs(gym.spaces.Box(0, 1, (self.n_observations,)))
        return describe_inputs(self.source_space)

    @property
    def n_actions(self) -> int:
        """The size of an action, which is 1 for a `Discrete` space."""
        return self.action_low.size

    @property
    def n_outputs(self) -> int:
        """The width of the action head: the number of means or logits."""
        return gym.spaces.flatdim(create_action_space(self.action_low, self.action_high))

    @property
    def is_continuous(self) -> bool:
        """Whether the action space is a `Box`."""
        return self.action_low.dtype.kind == "f"

    @property
    def is_discrete(self) -> bool:
        """Whether the action space is a `Discrete`. The two Multi spaces are not."""
        return self.action_low.ndim == 0

    @property
    def has_unit_actions(self) -> bool:
        """Whether all action bounds are ±1."""
        return bool((self.action_low == -1).all() and (self.action_high == 1).all())

    @property
    def has_huge_bounds(self) -> bool:
        """Whether any bound of a continuous action reaches `HUGE_BOUND`."""
        max_abs_bound = np.abs([self.action_low, self.action_high]).max()
        return self.is_continuous and bool(max_abs_bound >= HUGE_BOUND)


def get_spaces(env: Env) -> Spaces:
    """Return the spaces of `env`, or raise `InputError` if they are unsupported."""
    if space_error := find_space_error(env):
        raise InputError(f"it has {space_error}")
    space = env.observation_space
    low, high = get_bounds(env.action_space)
    return Spaces(gym.spaces.flatdim(space), low, high, get_source_space(space))


def get_bounds(space: Any) -> tuple[Array, Array]:
    """Return the inclusive bounds of an action space, as `Spaces` holds them."""
    match space:
        case gym.spaces.Discrete():
            high = np.array(space.n - 1, np.int64)
        case gym.spaces.MultiDiscrete():
            high = np.array(space.nvec - 1, np.int64)
        case gym.spaces.MultiBinary():
            high = np.ones(space.shape, np.int8)
        case _:
            return space.low, space.high
    return np.zeros_like(high), high


def create_action_space(low: Array, high: Array) -> gym.Space[Any]:
    """Return the action space whose `Spaces` have the bounds `low` and `high`.

    >>> create_action_space(np.array(0), np.array(2))
    Discrete(3)
    """
    if low.dtype.kind == "f":
        return gym.spaces.Box(low, high, dtype=low.dtype.type)
    if low.ndim == 0:
        return gym.spaces.Discrete(int(high) + 1)
    if low.dtype == np.int8:
        return gym.spaces.MultiBinary(len(low))
    return gym.spaces.MultiDiscrete(high + 1)


def find_space_error(env: Env) -> str | None:
    """Describe the first space of `env` that the trainers do not support, or return None."""
    observation_space, action_space = env.observation_space, env.action_space
    if reason := _find_action_space_error(action_space):
        return f"the action space {action_space!s:.200}; {reason}"
    if reason := find_observation_space_error(observation_space):
        return f"the observation space {observation_space!s:.200}; {reason}"
    return None


def _find_action_space_error(space: gym.Space[Any]) -> str | None:
    match space:
        case gym.spaces.Box(shape=[_]):
            is_valid = space.is_bounded() and np.issubdtype(space.dtype, np.floating)
            return None if is_valid else "it needs finite float bounds"
        case gym.spaces.Discrete() | gym.spaces.MultiDiscrete(shape=[_]):
            if np.any(space.start):
                return f"start={space.start} is not supported, so number the actions from 0"
            return None
        case gym.spaces.MultiBinary(shape=[_]):
            return None
    return "only Discrete and a one-dimensional Box, MultiDiscrete or MultiBinary are supported"


def unscale_action(actions: Array, low: Array, high: Array) -> Array:
    """Map `actions` from ±1 to the bounds. Clip last, because rounding may exceed the bounds.

    >>> unscale_action(np.array([-1, 0.5, 3]), np.array(5.0), np.array(35.0)).tolist()
    [5.0, 27.5, 35.0]
    """
    unscaled = ((high + low) / 2 + (high - low) / 2 * actions).astype(low.dtype)
    return np.asarray(np.minimum(np.maximum(unscaled, low), high))


def scale_uniform_samples(samples: Array, low: Array, high: Array) -> Array:
    """Turn samples from [0, 1) into random actions. A huge bound is replaced by a unit range.

    >>> low, high = np.array([0, -1e10, 5]), np.array([8, 1e10, 1e10])
    >>> scale_uniform_samples(np.full(3, 0.75), low, high).tolist()
    [6.0, 0.5, 5.75]
    >>> scale_uniform_samples(np.array([0, 0.34, 0.99]), np.array(0), np.array(2)).tolist()
    [0, 1, 2]
    """
    if low.dtype.kind != "f":
        return np.asarray(low + np.floor((high - low + 1) * samples), low.dtype)
    finite_low = np.where(low > -HUGE_BOUND, low, np.minimum(high, 0) - 1)
    finite_high = np.where(high < HUGE_BOUND, high, np.maximum(low, 0) + 1)
    actions = finite_low + (finite_high - finite_low) * samples
    return np.asarray(actions.clip(low, high), low.dtype)


class RescaleAction(Wrapper):
    """Rescales the action space to ±1, the range that an untrained policy explores."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._low, self._high = get_bounds(env.action_space)
        self.action_space = gym.spaces.Box(-1, 1, self._low.shape, np.float32)

    def step(self, action: Any) -> StepResult:
        """Step the environment with `action` converted to its units."""
        return self.env.step(unscale_action(action, self._low, self._high))


def get_action_bounds(env: EpisodeReplay) -> Arrays:
    """Return the arrays that describe the spaces in a saved model.

    These are the action bounds in the environment's units and, if the observations are flattened,
    their original space.
    """
    inner_env = env.env
    if isinstance(inner_env, RescaleAction):
        inner_env = inner_env.env
    spaces = get_spaces(inner_env)
    arrays = {"action_low": spaces.action_low, "action_high": spaces.action_high}
    if spaces.source_space is not None:
        arrays[OBSERVATION_SPACE_KEY] = encode_space(spaces.source_space)
    return arrays


def get_model_spaces(model: Arrays) -> Spaces:
    """Return the spaces on which a saved model was trained."""
    encoded_space = model.get(OBSERVATION_SPACE_KEY)
    source_space = None if encoded_space is None else decode_space(encoded_space)
    n_observations = len(model["obs_rms.mean"])
    return Spaces(n_observations, model["action_low"], model["action_high"], source_space)
