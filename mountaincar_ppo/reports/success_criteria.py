"""Criteria for a final policy: whether it is better than random, and whether it solves the task.

A criterion returns None if it is undetermined. All use the files in the run directory, and never
execute the user's code.
"""

import math
from collections.abc import Iterable
from statistics import fmean

import numpy as np
import scipy

from mountaincar_ppo.envs.policy_evaluation import EvaluationResult
from mountaincar_ppo.runs.run import Run

SOLVED_SUCCESS_RATE = 0.95
CONFIDENCE = 0.975  # one-sided


def has_learned(run: Run) -> bool | None:
    """Return whether `run` solves the task or, if that is undefined, is better than random."""
    solved = is_solved(run)
    return is_better_than_random(run) if solved is None else solved


def is_solved(run: Run) -> bool | None:
    """Compare the success rate with 95% or, if there is none, the raw return with the threshold."""
    result = run.summary.eval
    if result.success_rate is not None:
        return result.success_rate >= SOLVED_SUCCESS_RATE
    threshold = get_reward_threshold(run)
    return None if threshold is None else result.raw_return >= threshold


def is_better_than_random(run: Run) -> bool | None:
    """Return whether the final return is significantly above the random policy's."""
    random = run.baseline.random
    if random is None:
        return None
    result = run.summary.score
    if n_pairs := min(len(result.first_returns), len(random.first_returns)):
        return _is_better_on_paired_episodes(result, random, n_pairs)
    return is_better_on_unpaired_episodes(
        result, random
    )  # Formats 1 to 3 store no episode returns.


def _is_better_on_paired_episodes(
    result: EvaluationResult, random: EvaluationResult, n_pairs: int
) -> bool | None:
    """Apply a paired t-test, which removes the variance due to the initial state."""
    if n_pairs < 2:
        return None
    returns, random_returns = result.first_returns[:n_pairs], random.first_returns[:n_pairs]
    if math.isclose(fmean(returns), fmean(random_returns)):
        return False
    differences = np.subtract(returns, random_returns)
    standard_error = differences.std(ddof=1) / math.sqrt(n_pairs)
    return bool(differences.mean() > _get_critical_value(n_pairs) * standard_error)


def is_better_on_unpaired_episodes(result: EvaluationResult, random: EvaluationResult) -> bool:
    """Return whether the mean return is significantly above the random policy's (Welch's test)."""
    if math.isclose(result.shaped_return, random.shaped_return):
        return False
    standard_error = math.hypot(result.standard_error, random.standard_error)
    critical_value = _get_critical_value(min(result.episodes, random.episodes))
    return result.shaped_return - random.shaped_return > critical_value * standard_error


def _get_critical_value(n_episodes: int) -> float:
    return float(scipy.special.stdtrit(n_episodes - 1, CONFIDENCE))


def get_reward_threshold(run: Run) -> float | None:
    """Return the environment's `reward_threshold`, if it applies at the run's time limit."""
    return run.baseline.get_threshold(run.config.settings.max_episode_steps)


def count_true(outcomes: Iterable[bool | None]) -> int | None:
    """Count the true values, or return None if any value is None."""
    values = list(outcomes)
    return None if None in values else values.count(True)
