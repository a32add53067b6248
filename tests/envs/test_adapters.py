"""A nonconforming environment gives the same result as `SliderEnv`, or a specific error."""

import pytest

from mountaincar_ppo import InputError, check_lockstep, train
from mountaincar_ppo.envs.env_checker import check_env
from mountaincar_ppo.envs.task import Task
from tests.envs.helpers import (
    TINY_SETTINGS,
    assert_matches_reference,
    parametrize_algorithms,
    train_tiny_run,
)
from tests.helpers import SEED, get_nonconforming_env_id


@parametrize_algorithms
@pytest.mark.parametrize(
    "env_name",
    [
        "ListObservationEnv",
        "ReusedBufferEnv",
        "ArrayRewardEnv",
        "MutatesActionEnv",
        "IgnoresSeedEnv",
        "ThreeInstanceEnv",
    ],
)
def test_nonconforming_env_matches_reference(reference_runs, tmp_path, algo, env_name):
    assert_matches_reference(train_tiny_run(tmp_path, env_name, algo), reference_runs)


@pytest.mark.parametrize(
    "env_name", ["SingleInstanceEnv", "GlobalRngEnv", "ThermostatEnv", "IntegerObservationEnv"]
)
def test_lockstep_passes_on_nonconforming_env(tmp_path, env_name):
    env_id = get_nonconforming_env_id(env_name)
    results = check_lockstep(env=env_id, seed=SEED, hyperparams=TINY_SETTINGS, log_folder=tmp_path)
    assert [result.first_failure for result in results] == [None, None]


@pytest.mark.parametrize(
    ("env_name", "expected_message"),
    [
        ("WrongDtypeEnv", "dtype int8, which cannot represent"),
        ("WrongShapeEnv", r"shape \(3,\), but observation_space has shape \(2,\)"),
        ("VectorRewardEnv", r"must be a scalar, got \[1, 2\]"),
        ("OldStepApiEnv", "old Gym API.*terminated, truncated"),
        ("OldResetResultEnv", r"old Gym API.*\(observation, info\)"),
        ("OldResetSignatureEnv", "old Gym API.*seed=None"),
    ],
)
def test_invalid_env_is_rejected_with_cause(env_name, expected_message):
    with pytest.raises(InputError, match=f"{env_name}-v0: .*{expected_message}"):
        check_env(Task(get_nonconforming_env_id(env_name), 0, None))


def test_train_rejects_invalid_env_before_creating_log_directory(tmp_path):
    with pytest.raises(InputError, match=r"WrongShapeEnv-v0: .*shape \(3,\)"):
        train(env=get_nonconforming_env_id("WrongShapeEnv"), log_folder=tmp_path / "logs")
    assert not (tmp_path / "logs").exists()
