"""Each setting that an algorithm accepts must affect its weights."""

from functools import cache

import numpy as np
import pytest

from mountaincar_ppo.config.algorithms import ALGORITHMS
from mountaincar_ppo.config.settings import get_setting_keys
from tests.helpers import RecordingCallback, create_config, create_trainer

# With these, episodes are truncated, ratios are clipped, and the gSDE noise is resampled.
BASE_SETTINGS = {
    "n_timesteps": 32,
    "max_episode_steps": 10,
    "normalize": True,
    "n_envs": 1,
    "n_steps": 32,
    "batch_size": 16,
    "net_arch": [4],
    "init": "article",
    "tanh_mean": False,
    "log_std_init": 1,
    "use_sde": True,
    "sde_sample_freq": 4,
    "learning_rate": 0.01,
    "n_epochs": 2,
    "n_critic_updates": 2,
    "lstm_hidden_size": 4,
    "timeout_is_terminal": True,
}
# Every setting needs an entry, with a value that differs from the base value.
OVERRIDES = {
    "n_timesteps": 64,
    "max_episode_steps": 7,
    "step_penalty": 1,
    "normalize": False,
    "net_arch": [5],
    "init": "sb3",
    "tanh_mean": True,
    "rescale_actions": True,
    "env_kwargs": {"g": 1.62},
    "env_wrapper": {"gymnasium.wrappers.ClipReward": {"min_reward": -1}},
    "callback": "callbacks.ClipStoredActionsCallback",
    "activation_fn": "relu",
    "policy_kwargs": {"net_arch": [6]},
    "normalize_advantage": False,
    "clip_range_vf": 1e-5,
    "log_std_init": 0,
    "use_sde": False,
    "sde_sample_freq": 8,
    "n_envs": 2,
    "n_steps": 16,
    "batch_size": 8,
    "gamma": 0.5,
    "gae_lambda": 0.5,
    "learning_rate": 0.02,
    "adam_eps": 0.1,
    "n_epochs": 3,
    "clip_range": 1e-5,
    "ent_coef": 0.5,
    "vf_coef": 0,
    "bounds_loss_coef": 10,
    "max_grad_norm": 1e-4,
    "target_kl": 1e-9,
    "cg_max_steps": 1,
    "cg_damping": 5,
    "n_critic_updates": 3,
    "lstm_hidden_size": 5,
    "timeout_is_terminal": False,
    "timeout_bonus": 5,
    "store_clipped_actions": True,
}
EXCLUDED_KEYS = {"info_keywords", "algo_class"}  # for logging only; set by --algo
# The generic algorithms share their settings and their code path, so A2C represents them.
ALGOS = [*(name for name, algorithm in ALGORITHMS.items() if not algorithm.is_generic), "a2c"]
TRAINING_KEYS = [
    (algo, key) for algo in ALGOS for key in get_setting_keys(algo) if key not in EXCLUDED_KEYS
]


def train_weights(algo, **overrides):
    settings = {key: value for key, value in BASE_SETTINGS.items() if key in get_setting_keys(algo)}
    trainer = create_trainer(create_config(algo, env="Pendulum-v1", **settings | overrides))
    trainer.learn(RecordingCallback())
    parameters = trainer.get_parameters()
    return np.concatenate([array.ravel() for name, array in parameters.items() if "weight" in name])


get_base_weights = cache(train_weights)


@pytest.mark.parametrize("algo", ALGOS)
def test_equal_settings_give_equal_weights(algo):
    np.testing.assert_array_equal(train_weights(algo), get_base_weights(algo))


@pytest.mark.parametrize(("algo", "key"), TRAINING_KEYS)
def test_overriding_setting_changes_weights(algo, key):
    assert not np.array_equal(train_weights(algo, **{key: OVERRIDES[key]}), get_base_weights(algo))
