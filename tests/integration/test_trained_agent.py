"""Training that starts from the weights of another run (`--trained-agent`)."""

import re
import shutil

import numpy as np
import pytest

from mountaincar_ppo import (
    InputError,
    load_policy,
    resume,
    train,
)
from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.ranking import rank_groups
from mountaincar_ppo.runs.discovery import create_runs, find_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.run_store import RunStore
from tests.helpers import (
    assert_same_result,
    create_config,
    read_directory_tree,
    read_scalars,
)
from tests.interruption import train_until

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.mark.parametrize(
    ("source_algo", "algo"), [("ppo", "inhouse"), ("inhouse", "ppo"), ("ppo_lstm", None)]
)
def test_trained_agent_initializes_weights_and_statistics(
    trained_runs, tmp_path, source_algo, algo
):
    original_files = read_directory_tree(trained_runs[source_algo])
    overrides = {"learning_rate": 1e-12, "step_penalty": 0}
    (run_directory,) = train(
        algo,
        trained_agent=trained_runs[source_algo],
        n_timesteps=128,
        hyperparams=overrides,
        final_eval_episodes=2,
        log_folder=tmp_path,
    )
    assert read_directory_tree(trained_runs[source_algo]) == original_files
    source_parameters, parameters = (
        load_policy(trained_runs[source_algo]).model,
        load_policy(run_directory).model,
    )
    for name in (name for name in source_parameters if "rms" not in name):
        np.testing.assert_allclose(parameters[name], source_parameters[name], atol=1e-7)
    assert parameters["ret_rms.count"] == pytest.approx(source_parameters["ret_rms.count"] + 128)
    assert parameters["obs_rms.count"] == pytest.approx(
        source_parameters["obs_rms.count"] + 128, abs=2.1
    )
    assert re.fullmatch(
        rf"default learning_rate:1e-12 step_penalty:0 from:\S+/{source_algo}_seed\d+",
        Run(run_directory).config.variant,
    )


def test_run_with_trained_agent_is_not_reused_for_untrained_config(tmp_path):
    untrained_config = create_config()
    pretrained_config = untrained_config.model_copy(
        update={"trained_agent": "other_run", "agent_checksum": "1"}
    )
    (existing_run,) = create_runs(tmp_path, [pretrained_config])
    runs = RunStore(tmp_path).find_or_create([pretrained_config, untrained_config])
    assert [run == existing_run for run in runs] == [True, False]


def test_trained_agent_is_identified_by_weights_and_adds_its_steps(trained_runs, tmp_path):
    reused_path, log_directory = tmp_path / "agents/a", tmp_path / "logs"
    for seed, source, agent_path in [
        (0, "ppo", reused_path),
        (1, "inhouse", reused_path),
        (2, "ppo", tmp_path / "agents/b"),
    ]:
        shutil.rmtree(agent_path, ignore_errors=True)
        shutil.copytree(trained_runs[source], agent_path)
        (run_directory,) = train(
            "inhouse",
            seed=seed,
            trained_agent=agent_path,
            n_timesteps=128,
            final_eval_episodes=2,
            log_folder=log_directory,
        )

    groups = group_runs(find_runs(log_directory))
    assert sorted([run.config.seed for run in group.runs] for group in groups) == [[0, 2], [1]]
    assert len({group.variant for group in groups}) == 2
    assert groups[0].curves[0][0].tolist() == [512 + 99, 512 + 100]
    assert groups[0].settings["n_timesteps"] == 512 + 128
    assert read_scalars(run_directory)["final/score"][0][0] == 512 + 128
    assert "after 640 steps" in rank_groups(groups)[0].create_table().note


def test_run_resumes_after_trained_agent_is_deleted(copy_run, tmp_path):
    agent = copy_run("inhouse")
    (uninterrupted,) = train(
        trained_agent=agent, n_timesteps=384, final_eval_episodes=2, log_folder=tmp_path / "logs"
    )
    shutil.rmtree(agent)
    files = {"initial.npz": (uninterrupted / "initial.npz").read_bytes()}
    (interrupted,) = create_runs(tmp_path / "interrupted", [Run(uninterrupted).config], files)
    train_until(interrupted, checkpoint_step=128, crash_step=256)
    assert_same_result(uninterrupted, *resume(interrupted.path))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"hyperparams": {"net_arch": [9]}}, "net_arch cannot change"),
        ({"hyperparams": {"activation_fn": "relu"}}, "activation_fn cannot change"),
        ({"algo": "ppo_lstm"}, "other layers, such as an LSTM"),
        ({"env": "Pendulum-v1"}, "observation or action space"),
        ({"preset": "tuned"}, "cannot be combined with --preset"),
    ],
)
def test_incompatible_trained_agent_is_rejected(trained_runs, tmp_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        train(trained_agent=trained_runs["ppo"], log_folder=tmp_path / "logs", **options)
    assert not (tmp_path / "logs").exists()
