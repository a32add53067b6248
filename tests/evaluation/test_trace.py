"""`evaluate.py --trace`."""

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from mountaincar_ppo import evaluate
from tests.helpers import copy_run_with_overrides, get_nonconforming_env_id, read_csv_rows


class ArrayMetricEnv(gym.Env):
    """Reports its cumulative cost in one array, which it updates in place."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.cost = np.zeros(1)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.cost += np.abs(action)
        return np.zeros(1, np.float32), 0.0, False, False, {"cost": self.cost}


gym.register("InPlaceCost-v0", ArrayMetricEnv, max_episode_steps=5)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_column(path, name):
    return np.array([float(row[name]) for row in read_csv_rows(path)])


def test_trace_pairs_actions_with_preceding_observations(tmp_path):
    path = tmp_path / "episode.csv"
    (row,) = evaluate(
        policy=lambda observation: -observation[0] / 4,
        env=get_nonconforming_env_id("InfoMetricsEnv"),
        episodes=1,
        hyperparams={"info_keywords": "=cost, €"},
        trace=path,
    )
    position, action, reward, cost = (
        read_column(path, name) for name in ("observation_0", "action_0", "reward", "info.=cost, €")
    )
    np.testing.assert_allclose(action, -position / 4)
    np.testing.assert_allclose(reward, -abs(position + action / 4), atol=1e-6)
    assert reward.sum() == pytest.approx(row["shaped_return"])
    assert cost.tolist() == [step / 2 for step in range(1, 13)]
    with Image.open(tmp_path / "episode.png") as plot:
        assert plot.height > 500


def test_trace_records_array_metric_at_each_step(tmp_path):
    path, hyperparams = tmp_path / "episode.csv", {"info_keywords": "cost"}
    evaluate(policy=lambda _: 1, env="InPlaceCost-v0", hyperparams=hyperparams, trace=path)
    assert read_column(path, "info.cost").tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("policy", [None, lambda _: 0], ids=["run", "function"])
def test_trace_follows_first_row_when_names_are_equal(trained_runs, tmp_path, policy):
    runs = [
        copy_run_with_overrides(
            trained_runs["inhouse"], tmp_path / name / "default/seed0", max_episode_steps=length
        )
        for name, length in (("first", 7), ("second", 9))
    ]
    rows = evaluate(runs, policy=policy, episodes=1, trace=tmp_path / "episode.csv")
    assert (rows[0]["length"], rows[-1]["length"]) == (7, 9)
    assert len(read_csv_rows(tmp_path / "episode.csv")) == 7
