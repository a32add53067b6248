"""Inference in NumPy for an MLP actor-critic with continuous or `Discrete` actions.

A *model* is a dict of arrays: the weights under SB3's names, the normalization statistics
(`obs_rms.*`, `ret_rms.*`) and the spaces. Running one needs neither torch nor Numba.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.envs.spaces import Spaces, get_model_spaces, unscale_action
from mountaincar_ppo.numerics.arrays import Array, Arrays
from mountaincar_ppo.policies.conventions import CLIP, VARIANCE_EPSILON, get_layer_names


class PolicyState(NamedTuple):
    """The gSDE state of a policy, with one row per sub-environment."""

    noise: Array
    n_steps: Array  # stochastic steps since the episode started


class NumpyPolicy:
    """A trained policy that maps raw, flat observations to actions in the environment's units.

    :param model: The weights, normalization statistics and action bounds.
    :param settings: The settings with which `model` was trained.
    :param seed: The seed for stochastic actions.
    """

    def __init__(self, model: Arrays, settings: Settings, seed: int | None = None) -> None:
        self.model = model
        self.settings = settings
        self.rng = np.random.default_rng(seed)
        self.spaces = get_model_spaces(model)
        self._use_relu = settings.activation_fn == "relu"
        self._obs_std = np.sqrt(model["obs_rms.var"] + VARIANCE_EPSILON)
        if self.spaces.is_continuous:
            self._std = np.exp(np.atleast_2d(model["log_std"]))
        actor_names, critic_names = get_layer_names(settings)
        self._actor = _extract_layers(model, actor_names)
        self._critic = _extract_layers(model, critic_names)

    def predict(
        self,
        observation: ArrayLike,
        state: PolicyState | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
    ) -> tuple[Array, Any]:
        """Compute the actions for one observation or a batch, like SB3's `predict`.

        :param observation: A raw observation, or a batch with one per row.
        :param state: The state from the previous call, or None for the initial state.
        :param episode_start: For each row, whether to reset its state.
        :param deterministic: Whether to return the most likely action instead of a sample.
        :return: The actions, clipped to their bounds, and the next state. The state is None unless
            the policy samples with gSDE.
        :raises ValueError: If `observation` has the wrong shape.
        """
        inputs = self._normalize_observations(observation)
        features, outputs = _run_mlp(self._actor, inputs, self._use_relu)
        if self.spaces.is_discrete:
            if not deterministic:  # The Gumbel-max trick samples from softmax(outputs).
                outputs += self.rng.gumbel(size=outputs.shape)
            actions = outputs.argmax(axis=1)
        else:
            if self.settings.tanh_mean:
                outputs = np.tanh(outputs)
            if not deterministic and self.settings.use_sde:
                state = self._update_noise(self._reset_state(state, episode_start, len(inputs)))
                outputs += np.einsum("nf,nfa->na", features, state.noise)
            elif not deterministic:
                outputs += self._std * self.rng.standard_normal(outputs.shape)
            actions = self._convert_to_env_units(outputs)
        if np.ndim(observation) == 1:
            return actions[0], state
        return actions, state

    def predict_values(self, observations: ArrayLike) -> Array:
        """Return the critic's value estimates, in units of the shaped reward."""
        _, outputs = _run_mlp(
            self._critic, self._normalize_observations(observations), self._use_relu
        )
        values = outputs[:, 0]
        if self.settings.normalize_reward:
            values *= np.sqrt(self.model["ret_rms.var"] + VARIANCE_EPSILON)
        return values

    def _convert_to_env_units(self, outputs: Array) -> Array:
        low, high = self.spaces.action_low, self.spaces.action_high
        if self.settings.rescale_actions:
            return unscale_action(outputs, low, high)
        return outputs.astype(low.dtype, copy=False).clip(low, high)

    def _normalize_observations(self, observation: ArrayLike) -> Array:
        size = self.spaces.n_observations
        batch = np.atleast_2d(observation)
        if batch.shape[1:] != (size,):
            raise ValueError(
                f"observation should have shape ({size},) or (n, {size}), got"
                f" {np.shape(observation)}"
            )
        if self.settings.normalize_obs:
            batch = ((batch - self.model["obs_rms.mean"]) / self._obs_std).clip(-CLIP, CLIP)
        return batch.astype(np.float32)

    def _reset_state(
        self, state: PolicyState | None, episode_start: ArrayLike | None, n: int
    ) -> PolicyState:
        """Return the initial state if `state` is None, else reset the rows in `episode_start`."""
        if state is None:
            return PolicyState(np.zeros((n, *self._std.shape)), np.zeros(n, int))
        if episode_start is None:
            return state
        is_start = np.asarray(episode_start, bool).reshape(n)
        return state._replace(n_steps=np.where(is_start, 0, state.n_steps))

    def _update_noise(self, state: PolicyState) -> PolicyState:
        """Resample the gSDE noise of each row once in `noise_period` steps."""
        is_due = state.n_steps % self.settings.noise_period == 0
        noise = state.noise.copy()
        noise[is_due] = self._std * self.rng.standard_normal(noise[is_due].shape)
        return state._replace(noise=noise, n_steps=state.n_steps + 1)


def has_matching_spaces(model: Arrays, spaces: Spaces) -> bool:
    """Return whether `model` has the input order and the action space of `spaces`."""
    model_spaces = get_model_spaces(model)
    model_bounds = np.array([model_spaces.action_low, model_spaces.action_high], np.float32)
    env_bounds = np.array([spaces.action_low, spaces.action_high], np.float32)
    return (
        np.array_equal(model_bounds, env_bounds)
        and model_spaces.n_outputs == spaces.n_outputs
        and model_spaces.is_continuous == spaces.is_continuous
        and model_spaces.describe_inputs() == spaces.describe_inputs()
    )


def _extract_layers(model: Arrays, names: list[str]) -> list[tuple[Array, Array]]:
    return [(model[f"{name}.weight"].T.copy(), model[f"{name}.bias"]) for name in names]


def _run_mlp(layers: list[tuple[Array, Array]], inputs: Array, relu: bool) -> tuple[Array, Array]:
    """Return the last hidden layer's activations, and the linear head's output."""
    *hidden_layers, (head_weight, head_bias) = layers
    for weight, bias in hidden_layers:
        inputs = inputs @ weight + bias
        inputs = np.maximum(inputs, 0) if relu else np.tanh(inputs)
    return inputs, inputs @ head_weight + head_bias
