"""Settings and assertions for short runs on the environments of `nonconforming_envs.py`."""

import pytest

from mountaincar_ppo.envs.policy_evaluation import FunctionPolicy
from tests.helpers import assert_same_result, get_nonconforming_env_id, train_in_process

TINY_SETTINGS = {
    "n_timesteps": 128,
    "n_steps": 32,
    "batch_size": 32,
    "n_epochs": 1,
    "net_arch": [4],
}
ZERO_POLICY = FunctionPolicy(lambda observations: observations[:, :1] * 0)

parametrize_algorithms = pytest.mark.parametrize("algo", ["ppo", "inhouse"])


def train_tiny_run(log_directory, env_name, algo="inhouse", **overrides):
    env_id = get_nonconforming_env_id(env_name)
    return train_in_process(log_directory, algo, env=env_id, **TINY_SETTINGS | overrides)


def assert_matches_reference(run, reference_runs):
    expected = reference_runs[run.config.algo]
    assert_same_result(run.path, expected.path)
    assert run.summary.eval[:3] == pytest.approx(expected.summary.eval[:3], rel=1e-5)
