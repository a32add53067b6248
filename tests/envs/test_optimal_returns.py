import numpy as np
import pytest

from mountaincar_ppo.envs.mountain_car import (
    ARTICLE_TASK,
    MIN_STEPS_TO_GOAL,
    VELOCITY_SIGN_POLICY,
    ZERO_ACTION_POLICY,
)
from mountaincar_ppo.envs.policy_evaluation import evaluate_policy
from mountaincar_ppo.envs.value_iteration import (
    solve_discounted,
    solve_task,
)


def test_reference_policies_have_known_returns():
    optimal_policy = solve_task(ARTICLE_TASK)
    optimal_return = evaluate_policy(optimal_policy, ARTICLE_TASK).shaped_return
    assert optimal_return == pytest.approx(88.57, abs=0.1)
    initial_states = np.column_stack([np.linspace(-0.6, -0.4, 101), np.zeros(101)])
    values = optimal_policy.get_values_and_actions(initial_states)[:, 0]
    assert values.mean() == pytest.approx(optimal_return, abs=0.3)
    assert evaluate_policy(ZERO_ACTION_POLICY, ARTICLE_TASK).shaped_return == pytest.approx(-30)
    heuristic_return = evaluate_policy(VELOCITY_SIGN_POLICY, ARTICLE_TASK).shaped_return
    assert heuristic_return == pytest.approx(84.2, abs=0.5)


def test_optimal_policy_depends_on_time_limit():
    def evaluate_optimal_policy(max_episode_steps):
        task = ARTICLE_TASK._replace(max_episode_steps=max_episode_steps)
        return evaluate_policy(solve_task(task), task)

    # The goal is unreachable in 20 steps, so zero force is optimal.
    assert evaluate_optimal_policy(20).shaped_return == pytest.approx(-2)
    result = evaluate_optimal_policy(MIN_STEPS_TO_GOAL)
    assert result.success_rate == 1
    assert result.shaped_return > 87


def test_discounted_values_match_analytic_values():
    states = np.array([[0.44, 0.05], [0.38, 0.05]])  # one and two steps from the goal
    values = solve_discounted(0.1, 0.5).get_values_and_actions(states)[:, 0]
    assert values == pytest.approx([100, -0.1 + 0.5 * 100], abs=0.01)
