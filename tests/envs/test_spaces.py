"""Observation spaces that need a wrapper, and action bounds other than ±1."""

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from mountaincar_ppo import evaluate, load_policy
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.policies.numpy_policy import NumpyPolicy
from mountaincar_ppo.reports.success_criteria import is_better_than_random
from tests.envs.helpers import assert_matches_reference, parametrize_algorithms, train_tiny_run
from tests.helpers import RecordingCallback, create_config, create_trainer, get_nonconforming_env_id

THERMOSTAT_ID = get_nonconforming_env_id("ThermostatEnv")
THERMOSTAT_HALF_RANGES = [14.75, 0.05]


@parametrize_algorithms
def test_flattened_dict_observation_matches_reference(reference_runs, tmp_path, algo):
    wrapper = "gymnasium.wrappers.FlattenObservation"
    run = train_tiny_run(tmp_path, "DictObservationEnv", algo, env_wrapper=wrapper)
    assert_matches_reference(run, reference_runs)
    assert is_better_than_random(run) is not None
    assert is_better_than_random(run) == is_better_than_random(reference_runs[algo])


@parametrize_algorithms
@pytest.mark.parametrize("tanh_mean", [False, True])
def test_policy_and_sb3_files_predict_actions_in_env_units(tmp_path, algo, tanh_mean):
    overrides = {"init": "article", "tanh_mean": tanh_mean, "log_std_init": -2}
    run = train_tiny_run(tmp_path, "ThermostatEnv", algo, **overrides)
    env = Task.from_config(run.config).make()
    policy = load_policy(run.path, seed=0)
    observations = np.random.default_rng(0).normal(size=(50, 2))
    expected_actions, _ = policy.predict(observations, deterministic=True)
    sampled_actions, _ = policy.predict(observations)
    assert all(map(env.action_space.contains, [*expected_actions, *sampled_actions]))

    export_directory = tmp_path / "export"
    evaluate(run.path, env=THERMOSTAT_ID, export_sb3=export_directory)
    expected_std = np.exp(policy.model["log_std"]) * THERMOSTAT_HALF_RANGES
    for directory in [export_directory, run.path] if algo == "ppo" else [export_directory]:
        normalizer = VecNormalize.load(directory / "vecnormalize.pkl", DummyVecEnv([lambda: env]))
        model = PPO.load(directory / "model.zip", device="cpu")
        actions, _ = model.predict(normalizer.normalize_obs(observations), deterministic=True)
        np.testing.assert_allclose(actions, expected_actions, rtol=1e-5, atol=1e-6)
        assert model.policy.log_std.exp().tolist() == pytest.approx(expected_std, rel=1e-5)


@parametrize_algorithms
def test_trainer_learns_optimal_action_outside_unit_range(algo):
    settings = {"n_timesteps": 3072, "n_steps": 128, "net_arch": [8], "learning_rate": "lin_1e-2"}
    config = create_config(algo, env=THERMOSTAT_ID, gamma=0, n_epochs=4, **settings)
    trainer = create_trainer(config)
    trainer.learn(RecordingCallback())
    policy = NumpyPolicy(trainer.get_parameters(), config.settings)
    action, _ = policy.predict([0, 1], deterministic=True)
    # The initial action is 25.45. Without rescaling, it stays at the lower bound of 10.7.
    assert action[0] == pytest.approx(20, abs=3)


@parametrize_algorithms
def test_saturated_tanh_mean_reaches_action_bound(algo):
    config = create_config(algo, env="Pendulum-v1", tanh_mean=True)
    parameters = create_trainer(config).get_parameters()
    parameters["action_net.bias"][:] = 50
    action, _ = NumpyPolicy(parameters, config.settings).predict([0, 0, 0], deterministic=True)
    assert action == 2
