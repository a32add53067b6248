"""The results, tables, plots and TensorBoard data of one sweep."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from mountaincar_ppo import (
    InputError,
    evaluate,
    results,
)
from mountaincar_ppo.config.settings import SETTING_KEYS
from mountaincar_ppo.reports.compare_runs import create_runs_report
from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.ranking import rank_groups
from mountaincar_ppo.runs.discovery import find_runs
from tests.helpers import (
    read_scalars,
    run_command,
    to_hyperparams_args,
)

# The policy outputs zero force, so each return is -step_penalty * max_episode_steps.
ZERO_ACTION_SETTINGS = {
    "init": "sb3",
    "log_std_init": -20,
    "learning_rate": 1e-12,
    "n_steps": 64,
    "net_arch": [4],
}


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module", autouse=True)
def sweep_output(log_directory):
    """Train the sweep into `log_directory`, and return the command's stdout."""
    arguments = ["--algo", "inhouse", "-n", 640, "-f", log_directory, "--final-eval-episodes", 5]
    arguments += ["--sweep", "step_penalty:0,0.1,0.5", "max_episode_steps:20,300"]
    return run_command("train", *arguments, *to_hyperparams_args(ZERO_ACTION_SETTINGS)).stdout


def test_variants_are_evaluated_on_preset_task(log_directory):
    rows = results(log_directory)
    assert len({row["variant"] for row in rows}) == len(rows) == 6
    for row in rows:
        training_task_return = -row["step_penalty"] * row["max_episode_steps"]
        assert row["shaped_return"] == pytest.approx(training_task_return, abs=0.01)
        assert row["score"] == pytest.approx(-30, abs=0.01)
    identity_keys = {"run", "algo", "preset", "env", "seed", "status"}
    assert rows[0].keys() >= {*identity_keys, *SETTING_KEYS}
    groups = group_runs(find_runs(log_directory))
    assert len(rank_groups(groups)) == 1
    steps, returns = groups[0].curves[0]
    assert returns == pytest.approx(-0.1 * np.diff(steps, prepend=0), abs=0.01)


def test_report_matches_printed_ranking_and_plots_sweep(log_directory, sweep_output):
    report = create_runs_report(log_directory)
    printed_rows = [line.split() for line in sweep_output.splitlines()]
    assert len(report.tables[0].rows) == 6
    assert all(" ".join(row).split() in printed_rows for row in report.tables[0].rows)
    assert "One seed is not enough" in sweep_output
    assert "evaluated on the task in the title" in sweep_output
    assert {"settings_1", "heat_map_1", "maps_1"} <= set(report.figures)


def test_tensorboard_logs_hparams_and_final_return(log_directory):
    run = find_runs(log_directory)[-1]
    accumulator = EventAccumulator(str(run.path)).Reload()
    (content,) = accumulator.PluginTagToContent("hparams").values()
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["variant"].string_value == run.config.variant
    assert hparams["step_penalty"].number_value == run.config.settings.step_penalty
    assert hparams["learning_rate"].number_value == 1e-12
    assert read_scalars(run.path)["final/score"] == [(640, pytest.approx(-30, abs=0.01))]


def test_evaluate_accepts_only_task_overrides(log_directory):
    overrides = {"step_penalty": 2, "max_episode_steps": 7}
    returns = [
        row["shaped_return"] for row in evaluate(log_directory, episodes=1, hyperparams=overrides)
    ]
    assert returns == pytest.approx([-14] * 6, abs=0.01)
    with pytest.raises(InputError, match=r"only step_penalty.*not 'gamma'"):
        evaluate(log_directory, hyperparams={"gamma": 1})
