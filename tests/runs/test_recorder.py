"""The logs that a short run writes."""

import numpy as np
import pytest

from mountaincar_ppo import train
from mountaincar_ppo.runs.run import Run
from tests.helpers import (
    SMALL_SETTINGS,
    assert_same_result,
    get_probe_env_id,
    read_csv_rows,
    read_scalars,
    train_in_process,
)


def read_steps_by_tag(directory):
    return {tag: [step for step, _ in points] for tag, points in read_scalars(directory).items()}


@pytest.mark.parametrize("algo", ["ppo", "inhouse", "trpo", "ppo_lstm"])
def test_episodes_are_logged_to_csv_and_tensorboard(trained_runs, algo):
    rows = read_csv_rows(trained_runs[algo] / "episodes.csv")
    assert list(rows[0]) == ["step", "shaped_return", "raw_return", "length", "success"]
    assert [int(row["step"]) for row in rows] == [99, 100, 199, 200, 299, 300, 399, 400, 499, 500]
    scalars = read_scalars(trained_runs[algo])
    for column in list(rows[0])[1:]:
        expected = [(int(row["step"]), float(row[column])) for row in rows]
        np.testing.assert_allclose(scalars[f"episode/{column}"], expected, rtol=1e-6)
    for row in rows:  # The returns are not normalized: 50 steps with a penalty of 0.1.
        assert float(row["raw_return"]) - float(row["shaped_return"]) == pytest.approx(5)
    assert Run(trained_runs[algo]).summary.timesteps == 512


def test_trainers_log_identical_tags_and_steps(trained_runs):
    steps = read_steps_by_tag(trained_runs["inhouse"])
    assert steps == read_steps_by_tag(trained_runs["ppo"])
    for tag in ("train/loss", "rollout/ep_rew_mean", "time/fps"):
        assert steps[tag] == [128, 256, 384, 512]
    assert steps["eval/mean_reward"] == steps["eval/success_rate"] == [256, 512]
    assert {"settings", "custom_scalars__config__"} <= set(steps)


def test_result_is_independent_of_jobs_and_eval_freq(tmp_path):
    options = {
        "seed": [0, 1],
        "n_timesteps": 256,
        "hyperparams": SMALL_SETTINGS,
        "final_eval_episodes": 2,
        "log_folder": tmp_path,
    }
    sequential = train(jobs=1, eval_freq=0, **options)
    parallel = train(jobs=2, eval_freq=64, **options)
    assert [path.name for path in parallel] == [f"{path.name}_2" for path in sequential]
    for expected, actual in zip(sequential, parallel, strict=True):
        assert_same_result(actual, expected)
    assert len({(path / "episodes.csv").read_text() for path in sequential}) == 4


def test_success_column_uses_is_success_from_info(tmp_path):
    run = train_in_process(tmp_path, env=get_probe_env_id("Match"), n_timesteps=2048)
    episodes = run.read_episodes()
    assert set(episodes["success"]) == {0, 1}
    np.testing.assert_array_equal(episodes["success"], episodes["raw_return"] > -0.05)
