"""The stages that lockstep compares, their tolerances, and the results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.mountain_car import get_task_metadata
from mountaincar_ppo.envs.task import Task
lazy from mountaincar_ppo.lockstep.sb3_recorder import UpdateTrace

# In order of computation. docs/inhouse.md justifies each value; 0 marks a boolean check.
TOLERANCES = {
    "observations": 1e-3,
    "actions": 1e-3,
    "rewards": 1e-4,
    "stored actions": 1e-6,
    "values": 1e-4,
    "log-probabilities": 1e-3,
    "advantages": 1e-3,
    "returns": 1e-3,
    "policy loss": 1e-4,
    "value loss": 1e-4,
    "entropy loss": 1e-4,
    "gradient": 1e-4,
    "clipped gradient": 1e-4,
    "optimizer step": 1e-6,
    "training loop": 0,
    "episodes": 0,
    "logged metrics": 1e-3,
    "saved model": 1e-3,
    "seeding": 0,
}


class Failure(NamedTuple):
    """A stage that exceeded its tolerance."""

    stage: str
    update: int  # numbered from 1
    detail: str = ""


class LockstepResult:
    """The maximum difference at each stage for one configuration, and counts of what was compared.

    :param config: The configuration that both trainers run.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.max_differences = dict.fromkeys(TOLERANCES, 0.0)
        self.n_updates = 0
        self.n_optimizer_steps = 0
        self.n_truncations = 0
        self.n_terminations = 0
        self.n_perturbed_samples = 0
        self._failures: dict[str, Failure] = {}

    @property
    def first_failure(self) -> Failure | None:
        """The first failed stage of the first failed update, or None if the trainers agree."""
        failures = [self._failures[stage] for stage in TOLERANCES if stage in self._failures]
        return min(failures, key=lambda failure: failure.update, default=None)

    @property
    def has_incomplete_coverage(self) -> bool:
        """Whether a truncation or a termination is missing, on a task where both can be forced."""
        has_both = self.n_truncations > 0 and self.n_terminations > 0
        return get_task_metadata(Task.from_config(self.config)) is not None and not has_both

    def compare_arrays(
        self, stage: str, actual: ArrayLike, expected: ArrayLike, scale: ArrayLike = 1
    ) -> None:
        """Record the maximum of |actual − expected| / scale. NaN counts as infinite."""
        difference = np.subtract(actual, np.reshape(expected, np.shape(actual)), dtype=float)
        maximum = np.abs(np.divide(difference, scale)).max()
        self._record_difference(stage, float(np.nan_to_num(maximum, nan=np.inf, posinf=np.inf)))

    def check_condition(self, stage: str, condition: bool, detail: str = "") -> None:
        """Record a failure of `stage`, explained by `detail`, if `condition` is false."""
        self._record_difference(stage, 0 if condition else np.inf, detail)

    def count_update(self, trace: UpdateTrace) -> None:
        """Add a compared update to the counters."""
        self.n_updates += 1
        self.n_optimizer_steps += sum(trace.has_optimizer_step)
        self.n_perturbed_samples += trace.n_perturbed_samples
        for _, episode in trace.episodes:
            is_at_time_limit = episode.length == self.config.settings.max_episode_steps
            if is_at_time_limit and not episode.success:
                self.n_truncations += 1
            else:
                self.n_terminations += 1

    def _record_difference(self, stage: str, difference: float, detail: str = "") -> None:
        self.max_differences[stage] = max(self.max_differences[stage], difference)
        if difference > TOLERANCES[stage]:
            self._failures.setdefault(stage, Failure(stage, self.n_updates + 1, detail))


class LockstepSummary(NamedTuple):
    """The combined outcome of several configurations."""

    passed: bool
    message: str
    max_differences: dict[str, float]  # by stage


def summarize_results(results: Sequence[LockstepResult]) -> LockstepSummary:
    """Combine the results of several configurations.

    :param results: One result for each case.
    :return: A summary that passes if no stage failed and at least one case has full coverage.
    """
    max_differences = {
        stage: max(result.max_differences[stage] for result in results) for stage in TOLERANCES
    }
    for case_number, result in enumerate(results, start=1):
        if failure := result.first_failure:
            location = f"{failure.stage} (case {case_number}, update {failure.update})"
            message = f"SB3 PPO and In-house PPO differ, first at: {location}. {failure.detail}"
            return LockstepSummary(False, message.rstrip(), max_differences)
    if all(result.has_incomplete_coverage for result in results):
        message = "No stage differed, but no case included both a truncation and a termination."
        return LockstepSummary(False, message, max_differences)
    return LockstepSummary(True, "SB3 PPO and In-house PPO agree at every stage.", max_differences)


def compute_scale(values: ArrayLike, min_scale: float = 1.0) -> float:
    """Return max(|values|, min_scale), since float32 rounding error is relative to magnitude."""
    return max(min_scale, float(np.abs(values).max()))
