"""Faster versions of the methods that SB3's PPO calls at every step, with bit-identical results.

On a small network, most of a step is overhead: `nn.Module` calls, `Distribution` objects, deep
copies and `np.clip`. The subclasses here omit it, and round exactly as their base classes do.
They are installed only during training, so a saved model never refers to them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor, nn

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.sb3.policy import ArticlePolicy

Layer = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[type[nn.Module], Layer] = {nn.Tanh: torch.tanh_, nn.ReLU: torch.relu_}
SUPPORTED_POLICY_KWARGS = {
    *("net_arch", "activation_fn", "ortho_init", "log_std_init", "optimizer_kwargs"),
    *("tanh_mean", "wide_heads", "rescale_actions", "bounds_loss_coef"),
}
LOG_SQRT_2PI = torch.tensor(math.log(math.sqrt(2 * math.pi)))


def supports_fast_path(model: OnPolicyAlgorithm) -> bool:
    """Return whether `model` is a PPO with an MLP policy on one-dimensional `Box` spaces."""
    spaces = (model.observation_space, model.action_space)
    return (
        type(model) is PPO
        and type(model.policy) in (ActorCriticPolicy, ArticlePolicy)
        and model.policy.activation_fn in ACTIVATIONS
        and model.policy_kwargs.keys() <= SUPPORTED_POLICY_KWARGS
        and model.policy.optimizer_kwargs.keys() <= {"eps"}
        and all(isinstance(space, Box) and len(space.shape) == 1 for space in spaces)
    )


@contextmanager
def use_fast_path(model: Any) -> Iterator[None]:
    """Install the fast classes in `model`, and restore SB3's on exit.

    Callbacks in this context must not save the model, call its policy, read
    `policy.action_dist.distribution` or keep the `infos` of a non-terminal step.

    :param model: A model for which `supports_fast_path` is true, built on a `DummyVecEnv`.
    """
    overrides: list[tuple[object, type]] = [
        (model.policy, _FastPolicy),
        (model.rollout_buffer, _FastRolloutBuffer),
        (model.env.unwrapped, _FastDummyVecEnv),
    ]
    if vec_normalize := model.get_vec_normalize_env():
        overrides.append((vec_normalize, _FastVecNormalize))
        if model.n_envs == 1:
            overrides.append((vec_normalize.ret_rms, _SingleSampleMeanStd))
            if vec_normalize.norm_obs:
                overrides.append((vec_normalize.obs_rms, _SingleSampleMeanStd))
    with ExitStack() as stack:
        for instance, fast_class in overrides:
            base_class = type(instance)
            stack.callback(setattr, instance, "__class__", base_class)
            instance.__class__ = type(fast_class.__name__, (fast_class, base_class), {})
        # On the CPU, `foreach` runs Adam's usual kernels from a C++ loop instead of a Python one.
        (param_group,) = model.policy.optimizer.param_groups
        stack.callback(param_group.update, foreach=param_group["foreach"])
        param_group["foreach"] = True
        yield


class _FastPolicy(ActorCriticPolicy):
    """A policy that samples a rollout's actions with an `_ActionSampler`."""

    def set_training_mode(self, mode: bool) -> None:
        super().set_training_mode(mode)
        if not mode:  # `collect_rollouts` starts with this call.
            self._sampler = _ActionSampler(self)

    def __call__(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._sampler.sample_actions(obs)


class _ActionSampler:
    """`ActorCriticPolicy.forward` as plain torch calls, valid until the policy's next update.

    NumPy would be faster, but its matrix products and tanh round differently.
    """

    def __init__(self, policy: Any) -> None:
        self._latent_layers = list(map(_to_function, policy.mlp_extractor.policy_net))
        self._mean_layers = [_to_function(policy.action_net)]
        if isinstance(policy, ArticlePolicy) and policy.tanh_mean:
            self._mean_layers.append(torch.tanh_)
        value_modules = [*policy.mlp_extractor.value_net, policy.value_net]
        self._value_layers = list(map(_to_function, value_modules))
        self._sde = policy.action_dist if policy.use_sde else None
        self._std = policy.log_std.detach().exp()
        self._variance = self._std**2
        self._log_prob_terms = _get_log_prob_terms(self._std)

    def sample_actions(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the actions, values and log-probabilities for a batch of observations."""
        features = obs.float()
        values = _apply_layers(self._value_layers, features)
        latent = _apply_layers(self._latent_layers, features)
        mean = _apply_layers(self._mean_layers, latent)
        if self._sde is None:
            noise = torch.randn_like(mean).mul_(self._std)
            divisor, log_std = self._log_prob_terms
        else:
            noise = self._sde.get_noise(latent)
            variance = torch.mm(latent * latent, self._variance)
            divisor, log_std = _get_log_prob_terms(variance.add_(self._sde.epsilon).sqrt_())
        actions = noise.add_(mean)
        deviation = actions - mean  # Differs from the noise by rounding.
        log_probs = deviation.mul_(deviation).div_(divisor).sub_(log_std).sub_(LOG_SQRT_2PI)
        return actions, values, log_probs.sum(1)


def _get_log_prob_terms(std: Tensor) -> tuple[Tensor, Tensor]:
    """Return −2σ² and log σ, the terms of `Normal.log_prob` that depend only on σ."""
    variance = std * std
    return -(variance + variance), std.log()


def _to_function(module: nn.Module) -> Layer:
    """Return the torch call that a linear layer or an activation makes, without autograd."""
    if isinstance(module, nn.Linear):
        return partial(torch.addmm, module.bias.detach(), mat2=module.weight.detach().t())
    return ACTIVATIONS[type(module)]


def _apply_layers(layers: list[Layer], tensor: Tensor) -> Tensor:
    for layer in layers:
        tensor = layer(tensor)
    return tensor


class _FastRolloutBuffer(RolloutBuffer):
    """A `RolloutBuffer` without intermediate copies, and with vectorized TD errors."""

    def add(
        self,
        obs: Array,
        action: Array,
        reward: Array,
        episode_start: Array,
        value: Tensor,
        log_prob: Tensor,
    ) -> None:
        self.observations[self.pos] = obs
        self.actions[self.pos] = action
        self.rewards[self.pos] = reward
        self.episode_starts[self.pos] = episode_start
        self.values[self.pos] = value.numpy().ravel()
        self.log_probs[self.pos] = log_prob.numpy()
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: Tensor, dones: Array) -> None:
        next_values = np.vstack([self.values[1:], last_values.numpy().ravel()])
        next_non_terminal = 1.0 - np.vstack([self.episode_starts[1:], dones])
        deltas = self.rewards + self.gamma * next_values * next_non_terminal - self.values
        discounts = self.gamma * self.gae_lambda * next_non_terminal
        advantage = 0
        for step in reversed(range(self.buffer_size)):
            advantage = deltas[step] + discounts[step] * advantage
            self.advantages[step] = advantage
        self.returns = self.advantages + self.values


class _FastDummyVecEnv(DummyVecEnv):
    """A `DummyVecEnv` that deep-copies `info` only at the end of an episode."""

    def step_wait(self) -> VecEnvStepReturn:
        observations = self.buf_obs[None]  # type: ignore[index]  # SB3's key for a `Box` space.
        infos = []
        for index, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(self.actions[index])
            info["TimeLimit.truncated"] = truncated and not terminated
            self.buf_rews[index] = reward
            self.buf_dones[index] = terminated or truncated
            self.buf_infos[index] = info
            if terminated or truncated:
                info["terminal_observation"] = obs
                obs, self.reset_infos[index] = env.reset()
                info = deepcopy(info)
            observations[index] = obs
            infos.append(info)
        return observations.copy(), self.buf_rews.copy(), self.buf_dones.copy(), infos


class _FastVecNormalize(VecNormalize):
    """A `VecNormalize` without `deepcopy` and `np.clip`."""

    def normalize_obs(self, obs: Any) -> Any:
        if not self.norm_obs:
            return obs.copy()
        rms: Any = self.obs_rms
        return _clip((obs - rms.mean) / np.sqrt(rms.var + self.epsilon), self.clip_obs)

    def normalize_reward(self, reward: Array) -> Array:
        if not self.norm_reward:
            return reward.astype(np.float32)
        return _clip(reward / np.sqrt(self.ret_rms.var + self.epsilon), self.clip_reward)


def _clip(array: Array, limit: float) -> Array:
    """Clip `array` to [−limit, limit], and convert it to float32."""
    clipped: Array = np.minimum(np.maximum(array, -limit), limit)
    return clipped.astype(np.float32)


class _SingleSampleMeanStd(RunningMeanStd):
    """A `RunningMeanStd` for batches of size 1, whose variance is 0."""

    def update(self, arr: Array) -> None:
        delta = arr[0] - self.mean
        total_count = self.count + 1
        sum_of_squares = self.var * self.count + delta * delta * self.count / total_count
        self.mean = self.mean + delta / total_count
        self.var = sum_of_squares / total_count
        self.count = total_count
