import io
import pickle
import zipfile
from contextlib import suppress
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.peers import bare_sb3
from mountaincar_ppo.envs.training_envs import record_episodes, replay_episodes
from mountaincar_ppo.sb3 import checkpoint, fast_path
from mountaincar_ppo.sb3.fast_path import supports_fast_path, use_fast_path
from tests.helpers import (
    MOUNTAIN_CAR,
    SEED,
    SMALL_SETTINGS,
    RecordingCallback,
    create_config,
    create_trainer,
)


class RandomEnv(gym.Env):
    """Has several actions, both kinds of episode end, a reused `info` and values to clip."""

    def __init__(self, dtype):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), dtype)
        self.action_space = gym.spaces.Box(-1, 1, (9,), dtype)
        self._info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action):
        reward = action.sum() + self.np_random.standard_cauchy()
        terminated, truncated = (self.np_random.random(2) < 0.05).tolist()
        return self._sample_observation(), reward, terminated, truncated, self._info

    def _sample_observation(self):
        return self.np_random.standard_cauchy(5).astype(self.observation_space.dtype)


class CheckpointingCallback(RecordingCallback):
    """Stores the state of the trainer and its episodes after each update."""

    def __init__(self, trainer):
        super().__init__()
        self.trainer = trainer
        self.checkpoints = []

    def on_update_end(self, step, metrics):
        episodes = record_episodes(self.trainer.algorithm.env.unwrapped.envs)
        self.checkpoints.append(deepcopy((self.trainer.get_state(), episodes)))


@pytest.fixture
def sampler_calls(monkeypatch):
    """A list with one entry for each step that the fast path takes."""
    calls = []
    sample_actions = fast_path._ActionSampler.sample_actions

    def record_call(self, obs):
        calls.append(obs)
        return sample_actions(self, obs)

    monkeypatch.setattr(fast_path._ActionSampler, "sample_actions", record_call)
    return calls


def create_small_config(preset="default", algo="ppo", **overrides):
    return create_config(algo, preset, **{"n_timesteps": 192} | SMALL_SETTINGS | overrides)


def train_trainer(config, disable_fast_path=False):
    trainer = create_trainer(config)
    if disable_fast_path:
        trainer.callbacks.append(ConvertCallback(None))
    callback = RecordingCallback()
    trainer.learn(callback)
    return trainer, callback


def train_bare_script(config):
    model = bare_sb3.build(config.env, config.settings.to_dict("ppo"), SEED)
    return model.learn(config.settings.n_timesteps)


def assert_bitwise_equal(actual_model, expected_model):
    """Compare the weights and the statistics by position: the bare script's names differ."""
    actual_arrays = checkpoint.get_parameters(actual_model)
    expected_arrays = checkpoint.get_parameters(expected_model).values()
    for (name, actual), expected in zip(actual_arrays.items(), expected_arrays, strict=True):
        assert actual.tobytes() == expected.tobytes(), name


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("default", {}),
        ("default", {"net_arch": [128, 128], "n_steps": 512, "batch_size": 512}),
        ("default", {"n_envs": 3}),
        ("default", {"normalize": False, "init": "sb3", "tanh_mean": False}),
        ("default", {"activation_fn": "relu", "log_std_init": -0.7, "target_kl": 1e-5}),
        ("default", {"net_arch": [1], "gamma": 1, "gae_lambda": 1}),
        ("tuned", {"bounds_loss_coef": 0, "net_arch": [32, 32, 32]}),
        ("tuned", {"bounds_loss_coef": 0, "n_envs": 3, "tanh_mean": True}),
    ],
    ids=str,
)
def test_weights_equal_bare_script(preset, overrides, sampler_calls):
    config = create_small_config(preset, **overrides)
    trainer, _ = train_trainer(config)
    assert len(sampler_calls) * config.settings.n_envs == trainer.algorithm.num_timesteps
    assert_bitwise_equal(trainer.algorithm, train_bare_script(config))


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("listing", {}),
        ("tuned", {}),
        ("default", {"rescale_actions": True, "env": "Pendulum-v1"}),
        ("default", {"normalize": "obs", "clip_range_vf": 0.01}),
        ("default", {"normalize": "reward", "normalize_advantage": False}),
    ],
    ids=str,
)
def test_settings_beyond_bare_script_match_sb3_classes(preset, overrides, sampler_calls):
    config = create_small_config(preset, **overrides)
    expected_trainer, expected_callback = train_trainer(config, disable_fast_path=True)
    assert not sampler_calls
    trainer, callback = train_trainer(config)
    assert sampler_calls
    assert_bitwise_equal(trainer.algorithm, expected_trainer.algorithm)
    assert callback.episodes == expected_callback.episodes
    assert callback.updates == expected_callback.updates


@pytest.mark.parametrize(
    ("n_envs", "use_sde", "dtype"),
    [(1, False, np.float32), (1, True, np.float64), (3, False, np.float64), (3, True, np.float32)],
)
def test_multidimensional_actions_and_clipping_match_sb3(n_envs, use_sde, dtype):
    def create_model():
        env = DummyVecEnv([lambda: RandomEnv(dtype)] * n_envs)
        env = VecNormalize(env, clip_obs=1.1, clip_reward=0.3)
        return PPO("MlpPolicy", env, n_steps=64, n_epochs=2, use_sde=use_sde, seed=SEED)

    expected_model = create_model().learn(128 * n_envs)
    model = create_model()
    assert supports_fast_path(model)
    with use_fast_path(model):
        model.learn(128 * n_envs)
    assert_bitwise_equal(model, expected_model)


@pytest.mark.parametrize("preset", ["default", "tuned"])
def test_resumed_weights_equal_bare_script(preset, sampler_calls):
    config = create_small_config(preset, bounds_loss_coef=0)
    callback = CheckpointingCallback(create_trainer(config))
    callback.trainer.learn(callback)
    state, episodes = callback.checkpoints[0]
    sampler_calls.clear()

    trainer = create_trainer(config)
    observations = replay_episodes(trainer.algorithm.env.unwrapped.envs, episodes)
    trainer.restore_state(state, observations)
    trainer.learn(RecordingCallback())
    assert len(sampler_calls) == 128
    assert_bitwise_equal(trainer.algorithm, train_bare_script(config))


def test_saved_files_equal_those_of_sb3_classes():
    config = create_small_config()
    files = train_trainer(config)[0].export_files()
    expected_files = train_trainer(config, disable_fast_path=True)[0].export_files()
    assert files["vecnormalize.pkl"] == expected_files["vecnormalize.pkl"]
    assert type(pickle.loads(files["vecnormalize.pkl"])) is VecNormalize

    archive = io.BytesIO(files["model.zip"])
    expected_archive = io.BytesIO(expected_files["model.zip"])
    for name in ("policy.pth", "policy.optimizer.pth"):
        assert zipfile.ZipFile(archive).read(name) == zipfile.ZipFile(expected_archive).read(name)
    data = load_from_zip_file(archive)[0]
    expected_data = load_from_zip_file(expected_archive)[0]
    assert data.keys() == expected_data.keys()
    for name in ("policy_class", "rollout_buffer_class"):
        assert data[name] is expected_data[name]


def test_sb3_classes_are_restored_after_exception():
    model = create_trainer(create_small_config()).algorithm
    env = model.env
    instances = [model.policy, model.rollout_buffer, env, env.venv, env.obs_rms, env.ret_rms]
    expected_classes = list(map(type, instances))
    with suppress(KeyboardInterrupt), use_fast_path(model):
        assert set(map(type, instances)).isdisjoint(expected_classes)
        raise KeyboardInterrupt
    assert list(map(type, instances)) == expected_classes
    assert model.policy.optimizer.param_groups[0]["foreach"] is None


def test_custom_callback_disables_fast_path(sampler_calls):
    train_trainer(create_small_config(callback="callbacks.ClipStoredActionsCallback"))
    assert not sampler_calls


@pytest.mark.parametrize("algo", ["trpo", "ppo_lstm"])
def test_other_algorithms_are_unsupported(algo):
    assert not supports_fast_path(create_trainer(create_config(algo)).algorithm)


@pytest.mark.parametrize(
    ("model_class", "env_id", "policy_kwargs"),
    [
        (A2C, MOUNTAIN_CAR, {}),
        (PPO, "CartPole-v1", {}),
        (PPO, MOUNTAIN_CAR, {"activation_fn": torch.nn.ELU}),
        (PPO, MOUNTAIN_CAR, {"features_extractor_class": FlattenExtractor}),
        (PPO, MOUNTAIN_CAR, {"optimizer_kwargs": {"fused": True}}),
    ],
)
def test_other_models_are_unsupported(model_class, env_id, policy_kwargs):
    assert not supports_fast_path(model_class("MlpPolicy", env_id, policy_kwargs=policy_kwargs))
