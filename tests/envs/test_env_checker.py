"""The checks that run before training."""

import pytest

from mountaincar_ppo import InputError, evaluate, train
from mountaincar_ppo.runs.run import Run
from tests.envs.helpers import TINY_SETTINGS, assert_matches_reference, train_tiny_run
from tests.helpers import EVAL_EPISODES, SEED, get_nonconforming_env_id

parametrize_interfering_envs = pytest.mark.parametrize(
    "env_name", ["SharedStateEnv", "SingleInstanceEnv", "SharedConnectionEnv"]
)


@pytest.mark.parametrize("env_name", ["SharedStateEnv", "SingleInstanceEnv"])
def test_train_rejects_multiple_interfering_instances(tmp_path, env_name):
    env_id = get_nonconforming_env_id(env_name)
    with pytest.raises(InputError, match=r"cannot have two instances open.*n_envs:1"):
        train(env=env_id, hyperparams=TINY_SETTINGS | {"n_envs": 2}, log_folder=tmp_path)


@parametrize_interfering_envs
def test_single_interfering_instance_matches_reference(reference_runs, tmp_path, env_name):
    for algo in ("ppo", "inhouse"):
        run = train_tiny_run(tmp_path, env_name, algo)
        assert_matches_reference(run, reference_runs)
    (row,) = evaluate(run.path, env=get_nonconforming_env_id(env_name))
    assert row["raw_return"] == run.summary.eval.raw_return


def test_runs_of_single_instance_env_do_not_overlap(reference_runs, tmp_path):
    env_id = get_nonconforming_env_id("SingleInstanceEnv")
    options = {"seed": [SEED, SEED + 1], "hyperparams": TINY_SETTINGS, "log_folder": tmp_path}
    first_path, second_path = train(
        "inhouse", env=env_id, final_eval_episodes=EVAL_EPISODES, **options
    )
    assert_matches_reference(Run(first_path), reference_runs)
    assert Run(second_path).finished


def test_out_of_bounds_observations_warn_and_are_not_clipped(reference_runs, tmp_path):
    env_id = get_nonconforming_env_id("OutOfBoundsEnv")
    options = {"seed": SEED, "hyperparams": TINY_SETTINGS, "log_folder": tmp_path}
    with pytest.warns(UserWarning, match="outside its observation space"):
        (run_directory,) = train(
            "inhouse", env=env_id, final_eval_episodes=EVAL_EPISODES, **options
        )
    assert_matches_reference(Run(run_directory), reference_runs)
