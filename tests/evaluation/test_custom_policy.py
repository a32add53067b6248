"""`evaluate.py --policy`."""

from itertools import count

import numpy as np
import pytest

from mountaincar_ppo import InputError, evaluate, load_policy
from tests.helpers import MOUNTAIN_CAR


def apply_half_throttle(_observation):
    return 0.5


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_function_runs_on_default_task_with_clipped_actions():
    (row,) = evaluate(policy=f"{__name__}.apply_half_throttle", episodes=2)
    assert (row["env"], row["length"]) == (MOUNTAIN_CAR, 300)
    assert row["shaped_return"] == pytest.approx(-300 * (0.1 + 0.1 * 0.5**2))
    (row,) = evaluate(policy=lambda _: [-7], episodes=1)
    assert row["raw_return"] == pytest.approx(-300 * 0.1)


def test_function_and_run_use_same_episodes(trained_runs):
    policy = load_policy(trained_runs["inhouse"])
    function_row, run_row = evaluate(
        trained_runs["inhouse"],
        policy=lambda observation: policy.predict(observation, deterministic=True)[0],
        episodes=5,
    )
    assert (function_row["model"], run_row["model"]) == ("function", "final")
    assert function_row["raw_return"] == pytest.approx(run_row["raw_return"], abs=1e-4)
    assert function_row["raw_return_std"] == pytest.approx(run_row["raw_return_std"], abs=1e-4)


def test_stateful_function_runs_episodes_sequentially():
    calls = count()
    (row,) = evaluate(
        policy=lambda _: next(calls) % 2, episodes=2, hyperparams={"max_episode_steps": 4}
    )
    assert (row["raw_return"], row["raw_return_std"]) == pytest.approx((-0.2, 0))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda observation: observation[9], "raised IndexError: index 9"),
        (lambda observation: observation, r"expected a finite action of shape \(1,\)"),
        (lambda _: None, "returned None"),
        (lambda _: "left", "returned 'left'"),
        (lambda _: np.nan, "returned nan"),
        ("mine.py", "takes module.function"),
        ("math.pi", "is not callable"),
        ("fractions.Fraction", "is a class"),
        ("nowhere.rule", "cannot import nowhere.rule"),
    ],
)
def test_invalid_policy_error_names_cause(policy, message):
    with pytest.raises(InputError, match=message):
        evaluate(policy=policy)
