"""`evaluate_policy` against a plain loop and against analytic values."""

import numpy as np
import pytest

from mountaincar_ppo import load_policy
from mountaincar_ppo.envs.policy_evaluation import Episode, EvaluationResult, evaluate_policy
from mountaincar_ppo.envs.task import Task
from tests.helpers import MOUNTAIN_CAR


def test_batched_evaluation_matches_sequential_loop(trained_runs):
    policy = load_policy(trained_runs["inhouse"])
    task = Task(MOUNTAIN_CAR, 0.1, 5)
    returns = np.zeros(103)  # More episodes than one batch has.
    for index in range(len(returns)):
        env = task.make()
        observation, _ = env.reset(seed=7 + index)
        for _ in range(5):
            action, _ = policy.predict(observation, deterministic=True)
            observation, reward, *_ = env.step(action)
            returns[index] += reward
    result = evaluate_policy(policy, task, len(returns), seed=7)
    assert result.shaped_return == pytest.approx(returns.mean(), abs=1e-6)
    assert result.shaped_return_std == pytest.approx(returns.std(), abs=1e-6)


def test_evaluation_passes_policy_state_between_steps():
    class StepCountPolicy:
        def predict(self, observations, state, deterministic):
            step = (state or 0) + 1
            return np.full((len(observations), 1), step / 4), step

    control_cost = 0.1 * (1 + 4 + 9) / 16
    result = evaluate_policy(StepCountPolicy(), Task(MOUNTAIN_CAR, 0, 3), 2)
    assert result.raw_return == pytest.approx(-control_cost)


def test_success_rate_counts_unreported_success_as_failure():
    episodes = [Episode(0, 0, 1, success) for success in (True, None, None, False)]
    assert EvaluationResult.from_episodes(episodes).success_rate == 0.25
