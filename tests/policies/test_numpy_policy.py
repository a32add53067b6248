"""`NumpyPolicy` against SB3 and against analytic values."""

import io

import numpy as np
import pytest
import torch
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from mountaincar_ppo import evaluate, load_policy
from mountaincar_ppo.policies.numpy_policy import NumpyPolicy
from mountaincar_ppo.sb3.export import export_sb3_files
from tests.helpers import create_config, create_trainer
from wrappers import make_env

OBSERVATIONS = np.float32(np.random.default_rng(0).uniform([-0.6, -0.02], [-0.4, 0.02], (20, 2)))
SB3_CLASSES = {"ppo": PPO, "inhouse": PPO, "trpo": TRPO, "ppo_lstm": RecurrentPPO}


def create_untrained_policy(**overrides):
    config = create_config(**overrides)
    return NumpyPolicy(create_trainer(config).get_parameters(), config.settings, seed=0)


@pytest.mark.parametrize(
    ("algo", "exported"),
    [("ppo", False), ("trpo", False), ("ppo_lstm", False), *((algo, True) for algo in SB3_CLASSES)],
)
def test_predict_matches_sb3(trained_runs, tmp_path, algo, exported):
    directory = tmp_path if exported else trained_runs[algo]
    if exported:
        evaluate(trained_runs[algo], export_sb3=directory)
    sb3_model = SB3_CLASSES[algo].load(directory / "model.zip", device="cpu")
    normalizer = VecNormalize.load(directory / "vecnormalize.pkl", DummyVecEnv([make_env]))
    assert not normalizer.training

    policy = load_policy(trained_runs[algo])
    state = sb3_state = None
    for step in range(4):
        observations = np.roll(OBSERVATIONS, step, axis=0)
        episode_starts = np.arange(len(observations)) % 3 == step
        actual, state = policy.predict(observations, state, episode_starts, deterministic=True)
        expected, sb3_state = sb3_model.predict(
            normalizer.normalize_obs(observations), sb3_state, episode_starts, deterministic=True
        )
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("algo", ["ppo", "inhouse"])
@pytest.mark.parametrize("tanh_mean", [False, True])
def test_relu_policy_with_separate_layers_matches_sb3(algo, tanh_mean):
    net_arch = {"pi": [7], "vf": [5, 3]}
    config = create_config(
        algo, normalize=False, activation_fn="relu", net_arch=net_arch, tanh_mean=tanh_mean
    )
    model = create_trainer(config).get_parameters()
    policy = NumpyPolicy(model, config.settings)
    sb3_model = PPO.load(io.BytesIO(export_sb3_files(config, model)["model.zip"]), device="cpu")
    observations = np.linspace([-9, 3], [9, -3], 999, dtype=np.float32)

    actions, _ = policy.predict(observations, deterministic=True)
    expected_actions, _ = sb3_model.predict(observations, deterministic=True)
    np.testing.assert_allclose(actions, expected_actions, atol=2e-5)
    expected_values = sb3_model.policy.predict_values(torch.tensor(observations)).detach()[:, 0]
    np.testing.assert_allclose(policy.predict_values(observations), expected_values, atol=1e-4)


def test_predict_accepts_single_observation_or_batch(trained_runs):
    policy = load_policy(trained_runs["inhouse"])
    action, state = policy.predict(OBSERVATIONS[3].tolist(), deterministic=True)
    actions, _ = policy.predict(OBSERVATIONS, deterministic=True)
    assert (action.shape, action.dtype, state) == ((1,), np.float32, None)
    assert action == pytest.approx(actions[3], abs=1e-6)


def test_predict_rejects_wrong_observation_shape():
    with pytest.raises(ValueError, match=r"shape \(2,\) .* got \(3,\)"):
        create_untrained_policy().predict([1.0, 2.0, 3.0])


def test_stochastic_actions_are_clipped():
    actions, _ = create_untrained_policy().predict(OBSERVATIONS.repeat(20, 0))
    assert np.abs(actions).max() == 1


def test_stochastic_actions_have_policy_std():
    actions, _ = create_untrained_policy(init="sb3", log_std_init=-2).predict(np.zeros((9999, 2)))
    assert actions.std() == pytest.approx(np.exp(-2), rel=0.05)


def test_categorical_actions_follow_softmax():
    config = create_config(env="MountainCar-v0", rescale_actions=False)
    model = create_trainer(config).get_parameters()
    model["action_net.weight"][:] = 0
    model["action_net.bias"][:] = np.log([0.2, 0.7, 0.1])
    policy = NumpyPolicy(model, config.settings, seed=0)
    actions, _ = policy.predict(np.zeros((10_000, 2)))
    assert np.bincount(actions) / 10_000 == pytest.approx([0.2, 0.7, 0.1], abs=0.02)
    action, _ = policy.predict([0, 0], deterministic=True)
    assert (action, type(action)) == (1, np.int64)


def test_gsde_noise_is_resampled_at_sde_sample_freq():
    policy = create_untrained_policy(use_sde=True, sde_sample_freq=3, log_std_init=-5)
    state = None
    actions = []
    for _ in range(7):
        action, state = policy.predict(OBSERVATIONS[0], state)
        actions.append(action.item())
    assert (np.diff(actions) != 0).tolist() == [False, False, True, False, False, True]


def test_predict_values_undoes_reward_normalization():
    config = create_config()
    model = create_trainer(config).get_parameters() | {"ret_rms.var": np.array(9.0)}
    model["value_net.weight"][:] = 0
    model["value_net.bias"][:] = 2
    assert NumpyPolicy(model, config.settings).predict_values(OBSERVATIONS) == pytest.approx(2 * 3)
