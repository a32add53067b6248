"""A stored policy that SB3 runs, rebuilt from the settings and a `state_dict` without pickle."""

import math
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.numerics.arrays import Array, Arrays
from mountaincar_ppo.sb3.checkpoint import get_stored_spaces, set_parameters
from mountaincar_ppo.sb3.model_builder import SpacesOnlyEnv, build_model


class Sb3Policy:
    """The policy of any SB3 algorithm. It leaves torch's global generator unchanged.

    :param parameters: The weights, the normalization statistics and the spaces.
    :param config: The configuration of the run.
    :param seed: The seed of sampled actions.
    """

    def __init__(self, parameters: Arrays, config: RunConfig, seed: int | None = None) -> None:
        self.model = parameters
        env = SpacesOnlyEnv(*get_stored_spaces(parameters))
        with torch.random.fork_rng(devices=[]):
            self._algorithm: BaseAlgorithm = build_model(
                config.algo, [env], config.settings, seed=None
            )
        set_parameters(self._algorithm, parameters)
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if seed is None else seed)
        self._rng_state = generator.get_state()
        self._n_stochastic_steps = 0

    def predict(
        self,
        observation: ArrayLike,
        state: Any = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
    ) -> tuple[Array, Any]:
        """Return the actions for one raw observation or a batch, and the next `state`."""
        observations: Any = np.asarray(observation)
        if vec_normalize := self._algorithm.get_vec_normalize_env():
            observations = vec_normalize.normalize_obs(observations)
        starts = None if episode_start is None else np.asarray(episode_start).reshape(-1)
        if deterministic:
            return self._algorithm.predict(observations, state, starts, deterministic=True)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._rng_state)
            if self._algorithm.use_sde:
                self._update_noise(len(np.atleast_2d(observations)))
            result = self._algorithm.predict(observations, state, starts, deterministic=False)
            self._rng_state = torch.get_rng_state()
        return result

    def _update_noise(self, batch_size: int) -> None:
        """Resample gSDE's noise as often as in training."""
        algorithm: Any = self._algorithm
        actor = getattr(algorithm.policy, "actor", algorithm.policy)
        period = _get_noise_period(algorithm)
        has_other_size = len(actor.action_dist.exploration_matrices) != batch_size
        if has_other_size or self._n_stochastic_steps % period == 0:
            actor.reset_noise(batch_size)
        self._n_stochastic_steps += 1


def _get_noise_period(algorithm: Any) -> float:
    """Return the steps between gSDE samples: `sde_sample_freq`, or else one rollout."""
    if algorithm.sde_sample_freq > 0:
        return int(algorithm.sde_sample_freq)
    if not isinstance(algorithm, OffPolicyAlgorithm):
        return int(algorithm.n_steps)
    frequency, unit = cast(TrainFreq, algorithm.train_freq)
    return frequency if unit == TrainFrequencyUnit.STEP else math.inf
