import json

import pytest

from mountaincar_ppo import check_script, compare_runs, evaluate, results
from tests.helpers import MOUNTAIN_CAR, SEED, read_csv_rows, read_scalars

# Trains with action 0 and a 40-step limit, and has three kinds of evaluation with action 1.
EVALUATING_SCRIPT = f"""
import sys, gymnasium as gym, numpy as np
env, eval_env = gym.make("{MOUNTAIN_CAR}"), gym.make("{MOUNTAIN_CAR}")
bias = 0.0

def run_episode(env, action, is_stochastic=True, steps=40):
    env.reset()
    actions = (action + (is_stochastic and 0 * np.random.rand()) for _ in range(steps))
    return sum(env.step([value])[1] for value in actions)

for episode in range(1, 61):
    run_episode(eval_env, 1.0, steps=50)
    is_evaluation = episode % 3 == 0
    total = run_episode(env, 1.0 if is_evaluation else bias, is_stochastic=not is_evaluation)
    bias += 0 if is_evaluation else 1e-9 * total
run_episode(env, 1.0)
open("model.txt", "w").close()
print("done")
sys.exit(len(sys.argv) - 1 and env.unwrapped.state[1] != 0 and "late failure")
"""


DISCRETE_SCRIPT = """
import gymnasium as gym
env = gym.make("MountainCar-v0", max_episode_steps=20)
for _ in range(20):
    env.reset()
    for _ in range(20):
        env.step(env.action_space.sample())
"""


@pytest.mark.usefixtures("without_checks")
def test_comparison_supports_discrete_actions(script, tmp_path):
    path = script(DISCRETE_SCRIPT)
    result = check_script(path, seed=SEED, n_timesteps=400, log_folder=tmp_path / "logs", jobs=1)
    script_row, *baseline_rows = result.to_dict()["late_episodes"]
    assert script_row["mean_returns"] == [-20]
    assert [row["trainer"] for row in baseline_rows] == ["default ppo", "default inhouse"]


@pytest.mark.usefixtures("without_checks")
def test_comparison_uses_only_training_episodes(script, tmp_path):
    path, logs = script(EVALUATING_SCRIPT), tmp_path / "logs"
    result = check_script(path, seed=SEED, n_timesteps=2048, log_folder=logs, jobs=1)
    (run_directory,) = result.runs
    assert run_directory == logs / MOUNTAIN_CAR / "default" / f"ppo_script_seed{SEED}"
    assert list(path.parent.iterdir()) == [path]
    assert (run_directory / "output.txt").read_text() == "done\n"
    episodes = read_csv_rows(run_directory / "episodes.csv")
    assert [int(row["step"]) for row in episodes] == list(range(40, 1601, 40))
    assert {(row["shaped_return"], row["length"]) for row in episodes} == {("-4.0", "40")}
    assert read_scalars(run_directory)["episode/shaped_return"] == [
        (step, -4.0) for step in range(40, 1601, 40)
    ]
    assert sum("as evaluation" in warning for warning in result.remarks) == 3

    assert result.learned is False
    assert "Raise the time limit" in result.diagnosis
    script_row, *baseline_rows = json.loads(json.dumps(result.to_dict()))["late_episodes"]
    assert (script_row["mean_returns"], script_row["episodes"], script_row["time_limit"]) == (
        [-4.0],
        8,
        40,
    )
    assert [(row["trainer"], row["until_step"]) for row in baseline_rows] == [
        ("default ppo", 1600),
        ("default inhouse", 1600),
    ]

    # The readers of a log directory accept the script's run.
    rows = results(logs)
    assert sorted(row["algo"] for row in rows) == ["inhouse", "ppo", "script"]
    assert len({tuple(sorted(row)) for row in rows}) == 1
    assert len(evaluate(logs, episodes=1)) == 2

    script(EVALUATING_SCRIPT + "# edited")
    check_script(path, seed=SEED, n_timesteps=2048, log_folder=logs, jobs=1)
    assert len(results(logs)) == 4  # The baselines were reused.
    for baseline in logs.glob("*/*/[pi]*[oe]_seed*"):
        baseline.rename(tmp_path / baseline.name)
    report = compare_runs(logs)
    assert [row[0] for row in report.tables[0].rows] == ["ppo.py, version 1", "ppo.py, version 2"]
    assert "scripts_1" in report.figures


@pytest.mark.usefixtures("without_checks")
def test_crashed_run_keeps_episodes_and_is_not_compared(script, tmp_path):
    result = check_script(
        script(EVALUATING_SCRIPT), ["crash"], log_folder=tmp_path / "logs", jobs=1
    )
    assert "late failure" in result.failures[0]
    assert len(read_csv_rows(result.runs[0] / "episodes.csv")) == 40
    assert [row["status"] for row in results(tmp_path / "logs")] == ["failed"]
    assert not result.late_episodes
