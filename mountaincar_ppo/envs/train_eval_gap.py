"""Detection of an environment that changes during training, as a curriculum does.

Evaluation uses new instances, which start at the first level whatever level training reached.
"""

import math
from collections.abc import Sequence
from functools import partial

from mountaincar_ppo.envs.policy_evaluation import (
    SELECTION_SEED,
    Episode,
    EvaluationResult,
    Policy,
    evaluate_policy,
)
from mountaincar_ppo.envs.subproc_env import EnvWorkerPool
from mountaincar_ppo.envs.task import RequireEpisodeEnd, Task
from wrappers.types import Env

MAX_STEP_FRACTION = 0.2  # of the training steps
MIN_EPISODES, MAX_EPISODES = 3, 10
MIN_STANDARD_ERRORS = 4
MIN_RELATIVE_GAP = 0.1  # of the larger return


def detect_train_eval_gap(
    policy: Policy,
    task: Task,
    recent_episodes: Sequence[Episode],
    final_result: EvaluationResult,
    workers: EnvWorkerPool,
    n_training_steps: int,
) -> str | None:
    """Return a warning if the last training episodes cannot be repeated on a new instance.

    If the final evaluation differs from training, more episodes run with stochastic actions and the
    training wrappers. That excludes exploration and a wrapper's early episode ends as the cause.

    :param policy: The final policy.
    :param task: The training task.
    :param recent_episodes: The last training episodes.
    :param final_result: The deterministic evaluation of `policy` on `task`.
    :param workers: The processes to use.
    :param n_training_steps: The length of training, which bounds the cost of this check.
    :return: The warning, or None if there is no significant gap.
    """
    if len(recent_episodes) < MIN_EPISODES:
        return None
    if task.time_limit and any(episode.length > task.time_limit for episode in recent_episodes):
        return None  # A wrapper continues past the limit, so an episode might never end.
    training_result = EvaluationResult.from_episodes(recent_episodes[-MAX_EPISODES:])
    is_affordable = MAX_EPISODES * training_result.length <= MAX_STEP_FRACTION * n_training_steps
    if not (is_affordable and _differ_significantly(training_result, final_result)):
        return None
    env_fn = partial(_make_env, task)
    stochastic_result = evaluate_policy(
        policy, task, MAX_EPISODES, SELECTION_SEED, False, workers, env_fn=env_fn
    )
    if not _differ_significantly(training_result, stochastic_result):
        return None
    return (
        f"The stochastic policy returns {stochastic_result.raw_return:.4g} on a new instance of"
        " the environment, but its last training episodes returned"
        f" {training_result.raw_return:.4g}. If the environment changes during training, as in a"
        " curriculum, the evaluation is of its first level."
    )


def _make_env(task: Task) -> Env:
    env = task.make_training_env()
    return env if task.time_limit else RequireEpisodeEnd(env)


def _differ_significantly(first: EvaluationResult, second: EvaluationResult) -> bool:
    gap = abs(first.raw_return - second.raw_return)
    variance = sum(
        result.raw_return_std**2 / max(1, result.episodes - 1) for result in (first, second)
    )
    scale = max(abs(first.raw_return), abs(second.raw_return))
    return gap > MIN_STANDARD_ERRORS * math.sqrt(variance) and gap > MIN_RELATIVE_GAP * scale
