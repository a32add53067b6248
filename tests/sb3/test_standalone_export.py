"""Loading an exported model in plain SB3."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from stable_baselines3 import PPO

from mountaincar_ppo import InputError, evaluate, load_policy
from mountaincar_ppo.sb3.export import export_sb3_files
from tests.helpers import MOUNTAIN_CAR, create_config, create_trainer


def test_export_loads_and_trains_without_this_package(trained_runs, tmp_path):
    observations = np.float32(np.linspace([-0.6, 0.02], [-0.4, -0.02], 20))
    evaluate(trained_runs["inhouse"], export_sb3=tmp_path)
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["mountaincar_ppo", "wrappers", "callbacks"]))
import numpy
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
observations = numpy.array({observations.tolist()})
print(PPO.load("model.zip", device="cpu").predict(observations, deterministic=True)[0].tolist())
env = VecNormalize.load("vecnormalize.pkl", make_vec_env("{MOUNTAIN_CAR}"))
assert (env.normalize_obs(observations) == observations).all()
PPO.load("model.zip", env, device="cpu", n_steps=32).learn(1)
"""
    actions = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    expected, _ = load_policy(trained_runs["inhouse"]).predict(observations, deterministic=True)
    np.testing.assert_allclose(actions, expected, atol=1e-6)


def test_export_does_not_overwrite_previous_export(trained_runs, tmp_path):
    evaluate(trained_runs["inhouse"], export_sb3=tmp_path)
    with pytest.raises(InputError, match="exists"):
        evaluate(trained_runs["inhouse"], export_sb3=tmp_path)


def test_export_with_tanh_mean_preserves_gsde_log_std():
    config = create_config(use_sde=True, log_std_init=-3)
    files = export_sb3_files(config, create_trainer(config).get_parameters())
    assert PPO.load(io.BytesIO(files["model.zip"]), device="cpu").policy.log_std.tolist() == [[-3]]
