"""Saves and restores an episode in progress without pickling the environment."""

import json
from copy import deepcopy
from typing import Any, override

import numpy as np
from gymnasium.utils import RecordConstructorArgs
from numpy import asarray
from numpy.typing import NDArray

from wrappers.types import Env, ResetResult, StepResult, Wrapper


class EpisodeReplay(Wrapper, RecordConstructorArgs):
    """Record the reset state and the actions of the current episode, so that it can be replayed.

    The replay is exact if the episode depends only on `np_random`, the `options` of `reset` and
    the actions. `options` may contain JSON values, NumPy arrays and NumPy scalars.

    :param env: Environment to wrap.
    """

    def __init__(self, env: Env) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._reset_state: dict[str, Any] = {}
        self._actions: list[bytes] = []
        self._dtype = env.action_space.dtype

    @override
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        self._reset_state = {
            "seed": seed,
            "options": deepcopy(options),
            "generator": _get_bit_generator(self.np_random).state,
        }
        self._actions.clear()
        return self.env.reset(seed=seed, options=options)

    @override
    def step(self, action: Any) -> StepResult:
        self._actions.append(asarray(action, self._dtype).tobytes())
        return self.env.step(action)

    def extend_episode_so_far(self, actions: NDArray[Any]) -> None:
        """Record actions that bypassed this wrapper, which is faster than recording each step.

        :param actions: Actions passed directly to the inner environment, one row per step.
        """
        self._actions.append(asarray(actions, self._dtype).tobytes())

    def save_episode_so_far(self) -> tuple[str, NDArray[Any]]:
        """Serialize the episode in progress.

        :return: The arguments for `replay_episode_so_far`: the reset state as JSON, and the
            flattened actions.
        :raises TypeError: If the `options` of `reset` cannot be serialized.
        """
        start = json.dumps(self._reset_state, default=_encode_numpy)
        actions = np.frombuffer(b"".join(self._actions), self._dtype)
        return start, actions

    def replay_episode_so_far(self, start: str, actions: NDArray[Any]) -> Any:
        """Restore an episode by resetting the environment and repeating the actions.

        :param start: Reset state, from `save_episode_so_far`.
        :param actions: Actions, from `save_episode_so_far`.
        :return: The last observation, or that of a new episode if the replay ends the episode.
        """
        reset_state = json.loads(start, object_hook=_decode_numpy)
        generator = self.np_random
        _get_bit_generator(generator).state = reset_state["generator"]
        self.np_random = generator  # For a subprocess environment, the getter returns a copy.
        observation, _ = self.reset(seed=reset_state["seed"], options=reset_state.get("options"))
        for action in actions.reshape(-1, *(self.action_space.shape or ())):
            observation, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:  # Unrecorded state made the replay diverge.
                return self.reset()[0]
        return observation


def _get_bit_generator(generator: np.random.Generator) -> np.random.BitGenerator:
    """Return the bit generator of a `Generator` or of a legacy `RandomState`."""
    return np.random.default_rng(generator).bit_generator


def _encode_numpy(value: object) -> dict[str, Any]:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(
            f"reset options must contain only JSON or NumPy values, got {type(value).__name__}"
        )
    return {"numpy": value.tolist(), "dtype": value.dtype.str}


def _decode_numpy(fields: dict[str, Any]) -> Any:
    is_array = fields.keys() == {"numpy", "dtype"}
    if not is_array:
        return fields
    array = np.array(fields["numpy"], fields["dtype"])
    return array[()]  # Converts a 0-dimensional array back to a scalar.
