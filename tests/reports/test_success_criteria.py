import numpy as np
import pytest

from mountaincar_ppo.envs.baselines import get_builtin_baseline
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.reports.success_criteria import has_learned, is_better_than_random, is_solved
from mountaincar_ppo.runs.run import Run

PENDULUM = Task("Pendulum-v1", 0, 200)


@pytest.mark.parametrize(
    ("n_standard_errors", "return_std", "expected"), [(3, 0, True), (1, 0, False), (3, 9e3, False)]
)
def test_better_than_random_uses_standard_errors(
    create_fake_run, n_standard_errors, return_std, expected
):
    random = get_builtin_baseline(PENDULUM, 100).random
    # Each difference is well below the standard deviation of single episodes.
    mean_return = random.shaped_return + n_standard_errors * random.shaped_return_std / 99**0.5
    run = create_fake_run(mean_return, return_std=return_std, env=PENDULUM.env)
    assert is_better_than_random(run) is expected


def test_equal_return_is_not_better_than_random(create_fake_run):
    random = get_builtin_baseline(PENDULUM, 100).random
    run = create_fake_run(random.shaped_return, env=PENDULUM.env)
    # A constant difference has no variance, so even a rounding error would be significant.
    returns = tuple(value + 1e-10 for value in random.first_returns)
    result = run.summary.eval._replace(first_returns=returns)
    run.finish(run.summary.model_copy(update={"eval": result}))
    assert is_better_than_random(Run(run.path)) is False


@pytest.mark.parametrize(("difference", "expected"), [(5, True), (-5, False)])
def test_better_than_random_pairs_episodes(create_fake_run, difference, expected):
    random = get_builtin_baseline(PENDULUM, 100).random
    assert random.standard_error > 4 * abs(difference)
    run = create_fake_run(random.shaped_return - 10 * difference, return_std=300, env=PENDULUM.env)
    returns = np.array(random.first_returns) + difference + np.linspace(-1, 1, 100)
    result = run.summary.eval._replace(first_returns=tuple(returns.tolist()))
    run.finish(run.summary.model_copy(update={"eval": result}))
    assert is_better_than_random(Run(run.path)) is expected


def test_solved_requires_reward_threshold_at_registered_time_limit(create_fake_run):
    pytest.importorskip("Box2D")
    options = {"env": "LunarLanderContinuous-v3", "return_std": 90}
    unsolved_run = create_fake_run(-40, **options)
    assert is_better_than_random(unsolved_run) is True
    assert is_solved(unsolved_run) is False
    assert has_learned(unsolved_run) is False
    assert is_solved(create_fake_run(200, **options)) is True
    assert is_solved(create_fake_run(200, max_episode_steps=99, **options)) is None
