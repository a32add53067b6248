"""Periodic evaluation and best model selection."""

import math
from collections.abc import Callable

import numpy as np

from mountaincar_ppo.envs.policy_evaluation import SELECTION_SEED, EvaluationResult, evaluate_policy
from mountaincar_ppo.envs.subproc_env import EnvWorkerPool
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Arrays, add_prefix, extract_prefixed
from mountaincar_ppo.policies.factory import create_policy
from mountaincar_ppo.runs.media import TrajectoryRecorder
from mountaincar_ppo.runs.run import BEST, Run

SELECTION_EPISODES = 5


class BestModelTracker:
    """Evaluates intermediate models, and writes the best to best.npz.

    By default, a custom environment gets no instance in addition to the training ones. Its models
    are evaluated after those are closed, and logged at the steps at which they were submitted.

    :param run: The run.
    :param workers: The run's environment workers.
    :param log_result: Called with the step and the result of each evaluation.
    """

    def __init__(
        self, run: Run, workers: EnvWorkerPool, log_result: Callable[[int, EvaluationResult], None]
    ) -> None:
        self._run = run
        self._config = run.config
        self._workers = workers
        self._log_result = log_result
        self._pending: dict[int, Arrays] = {}
        self.task = Task.from_config(run.config).with_evaluation_wrappers(
            run.config.settings.env_wrapper
        )
        self.best_return = -math.inf
        self.trajectories: dict[int, TrajectoryRecorder] = {}  # of the latest evaluation, by step
        self.n_steps = 0  # environment steps, of completed and pending evaluations

    def submit_model(self, step: int, model: Arrays, episode_length: float) -> None:
        """Evaluate `model` now or after training, unless that would exceed the step budget."""
        estimated_steps = round(SELECTION_EPISODES * episode_length)
        fraction = self._config.max_eval_fraction
        if fraction is not None and self.n_steps + estimated_steps > fraction * step:
            return
        if self.task.is_custom and fraction is not None:
            self._pending[step] = {name: np.array(array) for name, array in model.items()}
            self.n_steps += estimated_steps
        else:
            workers = None if self.task.is_custom else self._workers
            result = self._evaluate_model(step, model, workers)
            self.n_steps += round(SELECTION_EPISODES * result.length)

    def finish(self, step: int, model: Arrays, final_result: EvaluationResult | None) -> None:
        """Evaluate the pending models and the final one.

        :param step: The last step.
        :param model: The final model.
        :param final_result: Its final evaluation, if that was on `task`.
        """
        if final_result and not self._pending and self.best_return == -math.inf:
            self._record_result(
                step, model, final_result
            )  # There is no other model to select from.
            return
        for pending_step, pending_model in [*self._pending.items(), (step, model)]:
            self._evaluate_model(pending_step, pending_model, self._workers)

    def get_pending_arrays(self) -> Arrays:
        """Return the pending models, for a checkpoint."""
        arrays: Arrays = {}
        for step, model in self._pending.items():
            arrays |= add_prefix(f"{step}.", model)
        return arrays

    def set_pending_arrays(self, arrays: Arrays) -> None:
        """Restore the result of `get_pending_arrays`."""
        steps = sorted({int(name.partition(".")[0]) for name in arrays})
        self._pending = {step: extract_prefixed(f"{step}.", arrays) for step in steps}

    def _evaluate_model(
        self, step: int, model: Arrays, workers: EnvWorkerPool | None
    ) -> EvaluationResult:
        policy = create_policy(model, self._config)
        if not self.task.is_custom:
            policy = TrajectoryRecorder(policy)
            self.trajectories = {step: policy}
        result = evaluate_policy(
            policy, self.task, SELECTION_EPISODES, SELECTION_SEED, workers=workers
        )
        self._record_result(step, model, result)
        return result

    def _record_result(self, step: int, model: Arrays, result: EvaluationResult) -> None:
        self._log_result(step, result)
        if result.shaped_return > self.best_return:
            self.best_return = result.shaped_return
            self._run.write_arrays(BEST, model)
