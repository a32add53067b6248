"""Exported files match `predict`, on raw observations and in the environment's units."""

import io
from itertools import product

import gymnasium as gym
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from stable_baselines3 import PPO

from mountaincar_ppo import InputError, evaluate, load_policy
from mountaincar_ppo.policies.numpy_policy import NumpyPolicy
from mountaincar_ppo.policies.onnx_export import serialize_onnx
from mountaincar_ppo.sb3.export import export_sb3_files
from tests.helpers import (
    MOUNTAIN_CAR,
    create_config,
    create_trainer,
    get_nonconforming_env_id,
    run_command,
)

# The first feature has a tiny std relative to its mean. Some rows exceed `clip_obs`.
MEAN, STD = np.array([101_325.123, -3]), np.array([0.5, 40])
SAMPLES = np.random.default_rng(0).standard_normal((200, 2)) * np.geomspace(0.1, 30, 200)[:, None]
SETTINGS = ("normalize", "activation_fn", "tanh_mean", "rescale_actions", "use_sde")
CASES = [
    dict(zip(SETTINGS, values, strict=True))
    for values in product([True, "reward"], ["tanh", "relu"], *[[False, True]] * 3)
    if values[3] or not values[2]  # `tanh_mean` implies `rescale_actions`.
]


def run_onnx(file, observations):
    """Run the model with ONNX's reference evaluator."""
    model = onnx.load_from_string(file) if isinstance(file, bytes) else onnx.load(file)
    onnx.checker.check_model(model, full_check=True)
    inputs = {"observations": observations}
    (actions,) = ReferenceEvaluator(model).run(["actions"], inputs)
    return actions


def create_policy_and_observations(settings):
    config = create_config(
        env=get_nonconforming_env_id("ThermostatEnv"), net_arch=[6, 5], init="article", **settings
    )
    model = create_trainer(config).get_parameters() | {"obs_rms.mean": MEAN, "obs_rms.var": STD**2}
    observations = SAMPLES
    if config.settings.normalize_obs:
        observations = MEAN + STD * SAMPLES
    if not config.settings.rescale_actions:  # Otherwise every action would be clipped.
        model["action_net.bias"] = (model["action_low"] + 1).astype(np.float32)
    return config, NumpyPolicy(model, config.settings), observations.astype(np.float32)


@pytest.mark.parametrize("settings", CASES, ids=str)
def test_both_exports_match_predict_for_every_setting(settings):
    config, policy, observations = create_policy_and_observations(settings)
    expected, _ = policy.predict(observations, deterministic=True)
    assert len(np.unique(expected)) > 20
    actions = run_onnx(serialize_onnx(policy), observations)
    assert (actions.dtype, actions.shape) == (np.float32, (200, 2))
    np.testing.assert_allclose(actions, expected, atol=1e-4)

    archive = io.BytesIO(export_sb3_files(config, policy.model)["model.zip"])
    actions, _ = PPO.load(archive, device="cpu").predict(observations, deterministic=True)
    np.testing.assert_allclose(actions, expected, atol=1e-3)


def test_sb3_run_model_zip_takes_raw_observations(trained_runs):
    observations = np.array([[-0.5, 0.01], [0.3, -0.06]], np.float32)
    model = PPO.load(trained_runs["ppo"] / "model.zip", device="cpu")
    np.testing.assert_allclose(
        model.predict(observations, deterministic=True)[0],
        load_policy(trained_runs["ppo"]).predict(observations, deterministic=True)[0],
        atol=1e-5,
    )


def test_export_onnx_writes_new_file_only(trained_runs, tmp_path):
    path = tmp_path / "policy.onnx"
    evaluate(trained_runs["trpo"], export_onnx=path)
    observations = np.array([[-0.5, 0.01]], np.float32)
    expected, _ = load_policy(trained_runs["trpo"]).predict(observations, deterministic=True)
    np.testing.assert_allclose(run_onnx(path, observations), expected, atol=1e-5)
    with pytest.raises(InputError, match="exists"):
        evaluate(trained_runs["trpo"], export_onnx=path)
    with pytest.raises(InputError, match=r"does not support the policy .*ppo_lstm"):
        evaluate(trained_runs["ppo_lstm"], export_onnx=tmp_path / "other.onnx")


def test_export_does_not_step_env(trained_runs, tmp_path, monkeypatch):
    env_class = type(gym.make(MOUNTAIN_CAR).unwrapped)
    monkeypatch.setattr(env_class, "step", lambda *_: pytest.fail("the environment was stepped"))
    rows = evaluate(
        trained_runs["inhouse"], export_sb3=tmp_path, export_onnx=tmp_path / "policy.onnx"
    )
    assert rows == []
    file_names = {path.name for path in tmp_path.iterdir()}
    assert file_names == {"model.zip", "vecnormalize.pkl", "policy.onnx"}


def test_export_command_prints_no_results(trained_runs, tmp_path):
    result = run_command(
        "evaluate", trained_runs["inhouse"], "--export-onnx", tmp_path / "policy.onnx"
    )
    assert result.stdout == ""
    assert f"Wrote {tmp_path / 'policy.onnx'}" in result.stderr


def test_unsupported_onnx_export_cancels_sb3_export(trained_runs, tmp_path):
    with pytest.raises(InputError, match="ppo_lstm"):
        evaluate(
            trained_runs["ppo_lstm"], export_sb3=tmp_path, export_onnx=tmp_path / "policy.onnx"
        )
    assert list(tmp_path.iterdir()) == []
