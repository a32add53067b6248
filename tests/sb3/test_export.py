"""The features extractor that holds an exported model's normalization."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.sb3.export import serialize_model
from tests.helpers import SMALL_SETTINGS, create_config, create_trainer, get_nonconforming_env_id


def create_wide_env(n_features):
    env = gym.Env()
    env.observation_space = gym.spaces.Box(-np.inf, np.inf, (n_features,))
    env.action_space = gym.spaces.Box(-1, 1, (1,))
    return env


def export_wide_model(n_features):
    """Return a model.zip whose observations have mean 3 and standard deviation 2."""
    env = VecNormalize(DummyVecEnv([lambda: create_wide_env(n_features)]))
    env.obs_rms.mean[:], env.obs_rms.var[:] = 3, 4
    model = PPO("MlpPolicy", env, n_steps=64, policy_kwargs={"net_arch": [4]}, device="cpu")
    return serialize_model(model, env, create_config("ppo"))["model.zip"]


def test_model_size_is_linear_in_observation_size():
    # One 3,000 × 3,000 matrix of float32 takes 36 MB.
    assert len(export_wide_model(3000)) < 1_000_000


def test_policy_kwargs_create_independent_extractors():
    loaded = PPO.load(io.BytesIO(export_wide_model(3)), device="cpu")
    rebuilt = PPO("MlpPolicy", create_wide_env(3), policy_kwargs=loaded.policy_kwargs, device="cpu")
    observations = torch.tensor([[3.0, 7.0, -99.0]])
    expected = [[0, 2, -10]]
    np.testing.assert_allclose(rebuilt.policy.features_extractor(observations), expected)
    for buffer in rebuilt.policy.features_extractor.buffers():
        buffer.zero_()
    np.testing.assert_allclose(loaded.policy.features_extractor(observations), expected)


@pytest.mark.parametrize("rescale_actions", [False, True])
def test_run_writes_model_zip_without_creating_env(monkeypatch, rescale_actions):
    config = create_config(
        "ppo",
        env=get_nonconforming_env_id("ThermostatEnv"),
        rescale_actions=rescale_actions,
        **SMALL_SETTINGS,
    )
    trainer = create_trainer(config)
    with Task.from_config(config).make() as env:
        expected_space = env.action_space
    monkeypatch.setattr(gym, "make", lambda *_, **__: pytest.fail("an environment was created"))
    model = PPO.load(io.BytesIO(trainer.export_files()["model.zip"]), device="cpu")
    assert model.action_space == expected_space
