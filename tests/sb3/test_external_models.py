"""Evaluation of zip files that SB3 scripts or RL Zoo saved. The RL Zoo files are synthetic."""

import base64
import json
import pickle
import shutil
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from mountaincar_ppo import InputError, evaluate
from mountaincar_ppo.envs.policy_evaluation import EVALUATION_SEED
from tests.helpers import MOUNTAIN_CAR, get_nonconforming_env_id, run_command

PENDULUM = "Pendulum-v1"


def compute_first_return(model, vec_normalize=None):
    env = gym.make(PENDULUM)
    observation, episode_return = env.reset(seed=EVALUATION_SEED)[0], 0
    for _ in range(200):
        if vec_normalize:
            observation = vec_normalize.normalize_obs(observation)
        action, _ = model.predict(observation, deterministic=True)
        observation, reward, *_ = env.step(action)
        episode_return += reward
    return episode_return


def format_zoo_yaml(values):
    pairs = "".join(f"  - - {key}\n    - {value}\n" for key, value in values.items())
    return f"!!python/object/apply:collections.OrderedDict\n-\n{pairs}"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def expected_returns(model_directory):
    """Save models and statistics. Return each model's first-episode return, computed by SB3."""
    returns = {}
    for seed, name in enumerate(["plain", "normalized", "other", "reward_only"]):
        env, vec_normalize = make_vec_env(PENDULUM, seed=seed), None
        if name != "plain":
            env = vec_normalize = VecNormalize(env, norm_obs=name != "reward_only")
        model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=seed, device="cpu").learn(128)
        model.policy.action_net.weight.data *= 300  # Make the return sensitive to the statistics.
        model.save(model_directory / f"{name}.zip")
        if vec_normalize:
            vec_normalize.save(model_directory / f"{name}.pkl")
        if name == "normalized":  # As if `learn` had never reset the environment.
            model._last_obs = model._last_original_obs = None
            model.save(model_directory / "unmarked.zip")
            assert abs(compute_first_return(model) - compute_first_return(model, env)) > 1
        returns[name] = pytest.approx(compute_first_return(model, vec_normalize))
        if name == "other":  # As in the vecnormalize.pkl of an export.
            vec_normalize.norm_obs = False
            vec_normalize.save(model_directory / "disabled.pkl")
    VecNormalize(make_vec_env(MOUNTAIN_CAR)).save(model_directory / "car.pkl")
    return returns


@pytest.fixture
def evaluate_layout(model_directory, expected_returns, tmp_path, monkeypatch):
    """Create `files` in the working directory, and evaluate the first. A dict is a YAML file."""
    monkeypatch.chdir(tmp_path)

    def evaluate_layout(files, env=PENDULUM, **options):
        for name, source in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            if isinstance(source, dict):
                (tmp_path / name).write_text(format_zoo_yaml(source))
            else:
                shutil.copy(model_directory / source, tmp_path / name)
        (row,) = evaluate(next(iter(files)), trust=True, episodes=1, env=env, **options)
        return row

    return evaluate_layout


@pytest.mark.parametrize(
    ("model", "other_files"),
    [
        ("plain", {}),
        ("plain", {"vecnormalize.pkl": "reward_only.pkl", "normal_scaler.pkl": "plain.zip"}),
        ("plain", {"b.zip": "other.zip", "b_vecnormalize.pkl": "other.pkl"}),
        ("normalized", {"vec_normalize.pkl": "normalized.pkl"}),
        ("normalized", {"model_vecnormalize.pkl": "normalized.pkl", "norm.pkl": "other.pkl"}),
        ("reward_only", {"vecnormalize.pkl": "reward_only.pkl"}),
    ],
)
def test_unambiguous_statistics_are_found(evaluate_layout, expected_returns, model, other_files):
    row = evaluate_layout({"model.zip": f"{model}.zip"} | other_files)
    assert row["raw_return"] == expected_returns[model]


@pytest.mark.parametrize("model", ["normalized.zip", "unmarked.zip"])
def test_checkpoint_uses_statistics_of_same_step(evaluate_layout, expected_returns, model):
    files = {
        "rl_100_steps.zip": model,
        "rl_vecnormalize_100_steps.pkl": "normalized.pkl",
        "rl_vecnormalize_200_steps.pkl": "other.pkl",
        "vecnormalize.pkl": "other.pkl",
    }
    assert evaluate_layout(files)["raw_return"] == expected_returns["normalized"]


@pytest.mark.parametrize(
    ("model", "other_files"),
    [
        ("normalized", {}),
        ("reward_only", {}),
        ("normalized", {"vecnormalize.pkl": "disabled.pkl"}),
        ("normalized", {"a_norm.pkl": "other.pkl", "b_norm.pkl": "normalized.pkl"}),
        ("normalized", {"final.zip": "other.zip", "vecnormalize.pkl": "other.pkl"}),
        ("normalized", {"rl_vecnormalize_200_steps.pkl": "other.pkl"}),
        ("unmarked", {"vecnormalize.pkl": "normalized.pkl"}),  # An export of version 0.5.0.
        ("plain", {"vec_normalize.pkl": "other.pkl"}),
    ],
)
def test_missing_or_ambiguous_statistics_are_rejected(evaluate_layout, model, other_files):
    with pytest.raises(InputError, match=r"model\.zip.*--vec-normalize FILE.*--vec-normalize none"):
        evaluate_layout({"model.zip": f"{model}.zip"} | other_files)


@pytest.mark.parametrize(
    ("model", "option", "expected"),
    [
        ("normalized", "stats/a.pkl", "normalized"),
        ("unmarked", "stats/a.pkl", "normalized"),
        ("reward_only", "none", "reward_only"),
        ("plain", "none", "plain"),
    ],
)
def test_vec_normalize_option_overrides_file_names(
    evaluate_layout, expected_returns, model, option, expected
):
    files = {
        "model.zip": f"{model}.zip",
        "model_vecnormalize.pkl": "other.pkl",
        "stats/a.pkl": "normalized.pkl",
    }
    assert evaluate_layout(files, vec_normalize=option)["raw_return"] == expected_returns[expected]


def test_command_accepts_vec_normalize_none(model_directory, expected_returns):
    flags = "--env", PENDULUM, "--vec-normalize", "none", "--episodes", 1, "--trust", "--json"
    (row,) = json.loads(run_command("evaluate", model_directory / "reward_only.zip", *flags).stdout)
    assert row["raw_return"] == expected_returns["reward_only"]


@pytest.mark.parametrize(
    ("option", "message"),
    [("absent.pkl", "absent.pkl is missing"), ("car.pkl", "Observation spaces do not match")],
)
def test_invalid_statistics_file_is_rejected(evaluate_layout, option, message):
    with pytest.raises(InputError, match=message):
        evaluate_layout({"model.zip": "normalized.zip", "car.pkl": "car.pkl"}, vec_normalize=option)


def test_vec_normalize_option_requires_zip_file(trained_runs):
    with pytest.raises(InputError, match=r"--vec-normalize none applies only to a \.zip"):
        evaluate(trained_runs["ppo"], vec_normalize="none")


@pytest.mark.parametrize(
    ("wrapper_class", "message"),
    [
        (gym.wrappers.RescaleObservation, "Observation spaces do not match"),
        (gym.wrappers.RescaleAction, "Action spaces do not match"),
    ],
)
def test_model_with_different_bounds_is_rejected(tmp_path, wrapper_class, message):
    env = wrapper_class(gym.make(PENDULUM), np.float32(-1), np.float32(1))
    PPO("MlpPolicy", env, device="cpu").save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=message):
        evaluate(tmp_path, trust=True, env=PENDULUM)


def test_model_for_different_env_is_rejected(evaluate_layout):
    with pytest.raises(InputError, match=f"does not match {MOUNTAIN_CAR}.*--env"):
        evaluate_layout({"model.zip": "plain.zip"}, env=None)


def test_model_with_integer_observations_is_accepted(tmp_path):
    env_id = get_nonconforming_env_id("IntegerObservationEnv")
    PPO("MlpPolicy", gym.make(env_id), device="cpu").save(tmp_path / "model.zip")
    assert evaluate(tmp_path, trust=True, env=env_id, episodes=1)[0]["env"] == env_id


def test_zip_file_requires_trust(tmp_path):
    with pytest.raises(InputError, match=r"unpickles.*--trust"):
        evaluate(tmp_path / "model.zip")


@pytest.mark.parametrize(
    ("directory", "statistics"), [(PENDULUM, "vecnormalize.pkl"), (".", "vec_normalize.pkl")]
)
def test_zoo_layouts_provide_env_and_statistics(
    evaluate_layout, expected_returns, directory, statistics
):
    files = {
        "model.zip": "normalized.zip",
        "best_model.zip": "other.zip",
        f"{directory}/{statistics}": "normalized.pkl",
        f"{directory}/args.yml": {"env": PENDULUM, "env_kwargs": "null", "gym_packages": []},
        f"{directory}/config.yml": {"normalize": "yes", "env_kwargs": "{g: 10.0}"},
        "another_run/args.yml": {"env": "Hopper-v4"},
        "another_run/config.yml": {"frame_stack": 4},
    }
    row = evaluate_layout(files, env=None)
    assert (row["raw_return"], row["env_kwargs"]) == (expected_returns["normalized"], {"g": 10})


def test_zoo_gym_packages_are_imported(evaluate_layout, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "short_pendulum.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Short-v0', 'gymnasium.envs.classic_control:PendulumEnv', 0, False, 7)"
    )
    arguments = {"env": "Short-v0", "gym_packages": ["short_pendulum"]}
    files = {"model.zip": "plain.zip", "args.yml": arguments, "config.yml": {"normalize": "no"}}
    assert evaluate_layout(files, env=None)["length"] == 7


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ({}, {"vec_env_wrapper": "my.VecHistory"}, "vec_env_wrapper: 'my.VecHistory' is not"),
        ({}, {"frame_stack": 4}, "frame_stack: 4 is not supported"),
        ({"gym_packages": ["nowhere"]}, {"gamma": 1}, "gym_packages: cannot import nowhere"),
        (
            {},
            {"env_wrapper": "{gymnasium.wrappers.RescaleAction: {min_action: 0, max_action: 1}}"},
            "Action spaces do not match",
        ),
    ],
)
def test_unsupported_zoo_config_is_rejected(evaluate_layout, arguments, settings, message):
    arguments = {"env": PENDULUM} | arguments
    with pytest.raises(InputError, match=message):
        evaluate_layout({"model.zip": "plain.zip", "args.yml": arguments, "config.yml": settings})


def test_old_gym_model_error_names_gym(tmp_path):
    space = pickle.dumps(gym.spaces.Box, protocol=0).replace(b"gymnasium", b"gym")
    with zipfile.ZipFile(tmp_path / "old.zip", "w") as archive:
        data = {"action_space": {":serialized:": base64.b64encode(space).decode()}}
        archive.writestr("data", json.dumps(data))
    with pytest.raises(InputError, match=r"old\.zip: it was saved with the old gym"):
        evaluate(tmp_path / "old.zip", trust=True)
