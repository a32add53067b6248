"""Adapter from the in-house PPO to the `Trainer` protocol."""

import json
from functools import cache

import numpy as np

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.envs.spaces import get_action_bounds
from mountaincar_ppo.inhouse.actor_critic import get_named_parameters
from mountaincar_ppo.inhouse.normalization import STATISTIC_NAMES
from mountaincar_ppo.inhouse.ppo import PPO
from mountaincar_ppo.numerics.arrays import Array, Arrays, is_finite
from mountaincar_ppo.runs.protocols import TrainingCallback
from wrappers import EpisodeReplay, make_env


class InhouseTrainer:
    """Trains the in-house PPO, and exposes its parameters and state as named arrays.

    :param config: Settings and seed of the run.
    :param envs: The training environments.
    """

    def __init__(self, config: RunConfig, envs: list[EpisodeReplay]) -> None:
        self.envs = envs
        self.ppo = PPO(envs, config.settings, config.seed)
        self._action_bounds = get_action_bounds(envs[0])
        policy = self.ppo.policy
        self._named_parameters = get_named_parameters(policy, policy.parameters, config.settings)

    def learn(self, callback: TrainingCallback) -> int:
        """Train for the remaining timesteps, and return the total number of timesteps."""
        self.ppo.learn(callback)
        return self.ppo.collector.num_timesteps

    def get_parameters(self) -> Arrays:
        """Return the weights, normalization statistics and action bounds, under SB3's names."""
        parameters = dict(self._named_parameters)
        collector = self.ppo.collector
        for index, name in enumerate(STATISTIC_NAMES):
            parameters[f"obs_rms.{name}"] = collector.obs_rms[index]
            parameters[f"ret_rms.{name}"] = collector.ret_rms[index, 0]
        parameters["obs_rms.count"] = parameters["obs_rms.count"][0]
        return parameters | self._action_bounds

    def has_finite_parameters(self) -> bool:
        """Return whether every weight is finite."""
        return is_finite(self.ppo.policy.parameters)

    def set_parameters(self, parameters: Arrays) -> None:
        """Load the weights and normalization statistics of a saved model."""
        collector = self.ppo.collector
        for name, view in self._named_parameters.items():
            view[...] = parameters[name]
        for index, name in enumerate(STATISTIC_NAMES):
            collector.obs_rms[index] = parameters[f"obs_rms.{name}"]
            collector.ret_rms[index] = parameters[f"ret_rms.{name}"]

    def get_observations(self) -> Array:
        """Return the latest unnormalized observation of each environment."""
        return self.ppo.collector.raw_observations

    def get_state(self) -> Arrays:
        """Return the arrays needed to resume exactly. Their keys are the checkpoint format."""
        ppo = self.ppo
        return {
            **self._get_state_buffers(),
            "counters": np.array([ppo.collector.num_timesteps, *ppo.optimizer.step_count]),
            "generator": np.array(json.dumps(ppo.rng.bit_generator.state)),
        }

    def restore_state(self, state: Arrays, observations: Array) -> None:
        """Load a checkpoint's `state` and the latest unnormalized `observations`."""
        ppo = self.ppo
        for name, buffer in self._get_state_buffers().items():
            buffer[:] = state[name].reshape(buffer.shape)
        ppo.collector.raw_observations[:] = observations
        ppo.collector.num_timesteps, ppo.optimizer.step_count[0] = state["counters"].tolist()
        ppo.rng.bit_generator.state = json.loads(state["generator"].item())

    def export_files(self) -> dict[str, bytes]:
        """Return no files: the in-house PPO has no model format other than `final.npz`."""
        return {}

    def _get_state_buffers(self) -> Arrays:
        """Return the arrays that training updates in place, by their checkpoint keys."""
        return {
            "parameters": self.ppo.policy.parameters,
            "adam_moments": self.ppo.optimizer.moments,
            "obs_statistics": self.ppo.collector.obs_rms,
            "return_statistics": self.ppo.collector.ret_rms,
            "returns": self.ppo.collector.returns,
        }


@cache
def load_kernels() -> None:
    """Compile or load every kernel by training for two steps, to keep that out of run timings."""
    settings = Settings(n_steps=2, n_epochs=1, net_arch=(1,), normalize=True)
    with EpisodeReplay(make_env(max_episode_steps=1)) as env:  # A truncation needs a kernel too.
        ppo = PPO([env], settings, seed=0)
        rollout = ppo.collect_rollouts(lambda *_: None)
        ppo.train(ppo.compute_returns_and_advantage(rollout))
