"""Adapters between policies that take flattened observations and callers that do not."""

from typing import Any, Protocol

from numpy.typing import ArrayLike

from mountaincar_ppo.envs.observations import Space, flatten_single_or_batch, unflatten_batch
from mountaincar_ppo.envs.policy_evaluation import Policy
from mountaincar_ppo.numerics.arrays import Array, Arrays


class TrainedPolicy(Protocol):
    """The policy of a stored model, whose arrays are in `model`."""

    model: Arrays

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
    ) -> tuple[Array, Any]:
        """Return the actions for one observation or a batch, and the next state, as in SB3."""


class FlatteningPolicy:
    """Takes observations as the environment returns them, and flattens them for `policy`.

    :param policy: A policy that takes flattened observations.
    :param observation_space: The environment's observation space.
    """

    def __init__(self, policy: TrainedPolicy, observation_space: Space) -> None:
        self.model = policy.model
        self.observation_space = observation_space
        self._policy = policy

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
    ) -> tuple[Array, Any]:
        """Compute the actions for one observation or a batch, like SB3's `predict`.

        :param observation: One observation, a list of them, or a vector environment's batch.
        :param state: The state from the previous call, or None for the initial state.
        :param episode_start: For each observation, whether to reset its state.
        :param deterministic: Whether to return the most likely action instead of a sample.
        :return: The actions and the next state.
        :raises ValueError: If `observation` does not match `observation_space`.
        """
        inputs = flatten_single_or_batch(self.observation_space, observation)
        actions, state = self._policy.predict(inputs, state, episode_start, deterministic)
        return actions[()], state  # A tabular environment cannot hash a 0-dimensional array.


class UnflatteningPolicy:
    """Evaluates a `policy` that another program trained on the unflattened `observation_space`."""

    def __init__(self, policy: Policy, observation_space: Space) -> None:
        self._policy = policy
        self._observation_space = observation_space

    def predict(
        self, observation: Array, state: Any = None, *, deterministic: bool = False
    ) -> tuple[Array, Any]:
        """Return one action per row of `observation`, and the next state."""
        batch = unflatten_batch(self._observation_space, observation)
        return self._policy.predict(batch, state, deterministic=deterministic)
