"""Loading of a zip file that SB3 saved. This unpickles the file, so the caller requires trust."""

from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib.ars.policies import ARSPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecNormalize

from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.runs.trust import EVALUATION_CODE_KEYS
from mountaincar_ppo.sb3.external_statistics import (
    OLD_GYM_MESSAGE,
    load_statistics,
    wrap_unpickling_errors,
)
from mountaincar_ppo.sb3.metadata import get_metadata
from mountaincar_ppo.sb3.rl_zoo import find_zoo_config
from wrappers.types import Env

# Inference needs no schedule, and a function that another Python version pickled may not load.
SCHEDULE_KEYS = (
    "learning_rate",
    "lr_schedule",
    "clip_range",
    "clip_range_vf",
    "exploration_schedule",
)


class ExternalModel(NamedTuple):
    """A loaded zip file, with the algorithm and the task where those are recorded."""

    policy: Any
    vec_normalize: VecNormalize | None
    algo: str | None
    env: str | None
    settings: dict[str, Any]

    def check_spaces(self, env: Env) -> None:
        """Raise SB3's `ValueError` unless the spaces of `env` equal those of the model."""
        space = self.policy.observation_space
        if isinstance(space, gym.spaces.Box) and space.dtype not in (np.float32, np.float64):
            # Tasks convert such observations to float32, as SB3's preprocessing does.
            space = gym.spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
        check_for_correct_spaces(env, space, self.policy.action_space)


class ExternalSb3Policy:
    """Adapts an `ExternalModel` to the `Policy` protocol. `seed` determines sampled actions."""

    def __init__(self, model: ExternalModel, seed: int) -> None:
        self._policy = model.policy
        self._vec_normalize = model.vec_normalize
        self._seed = seed

    def predict(
        self, observation: Any, state: Any = None, *, deterministic: bool = False
    ) -> tuple[Array, Any]:
        """Return the actions for a batch of raw observations, and the next `state`.

        A `state` of None marks the start of the episodes, so SB3's state is wrapped in a tuple.
        """
        if state is None:
            self._seed += 1
            torch.manual_seed(self._seed)
            actor = getattr(self._policy, "actor", self._policy)
            if getattr(actor, "use_sde", False):
                actor.reset_noise(len(observation))
            state = (None,)
        if self._vec_normalize:
            observation = self._vec_normalize.normalize_obs(observation)
        actions, lstm_state = self._policy.predict(observation, state[0], None, deterministic)
        return actions, (lstm_state,)


def load_external_model(path: Path, vec_normalize: str | None = None) -> ExternalModel:
    """Load a model that a run, RL Zoo or another SB3 program saved.

    :param path: The model's zip file.
    :param vec_normalize: The value of `--vec-normalize`: a path, "none", or None for the default.
    :return: The policy, its statistics and its recorded task.
    :raises InputError: If the model is corrupt or unsupported, or its statistics are unknown.
    """
    if zoo_config := find_zoo_config(path):
        zoo_config.validate_keys()
        zoo_config.import_packages()
    with wrap_unpickling_errors(path):
        data, parameters = read_zip_file(path, dict.fromkeys(SCHEDULE_KEYS, 0.0))
        policy_class, kwargs = data["policy_class"], dict(data["policy_kwargs"])
        if issubclass(policy_class, ActorCriticPolicy):
            kwargs["use_sde"] = data["use_sde"]
        if not issubclass(policy_class, ARSPolicy):  # ARS has no optimizer.
            kwargs["lr_schedule"] = lambda _: 0.0
        policy = policy_class(data["observation_space"], data["action_space"], **kwargs)
        policy.load_state_dict(parameters["policy"])
        metadata = get_metadata(data)
    statistics = load_statistics(path, data, zoo_config, vec_normalize)
    if metadata:
        recorded, settings = metadata, metadata["settings"]
    else:
        recorded = zoo_config.values if zoo_config else {}
        settings = {key: recorded[key] for key in EVALUATION_CODE_KEYS if key in recorded}
    return ExternalModel(policy, statistics, recorded.get("algo"), recorded.get("env"), settings)


def read_zip_file(
    path: Path, custom_objects: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the attributes and the state dicts of a zip file, as `load_from_zip_file` does."""
    data, parameters, _ = load_from_zip_file(path, custom_objects=custom_objects, device="cpu")
    if not data:
        raise InputError("it contains no SB3 model")
    if type(data["action_space"]).__module__.startswith("gym."):
        raise InputError(OLD_GYM_MESSAGE)
    return data, parameters
