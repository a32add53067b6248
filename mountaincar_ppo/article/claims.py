"""The claims in claims.yml: their schema, the metrics that they use, and the decision rule."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from mountaincar_ppo.config.settings import validate_model
from mountaincar_ppo.config.yaml_io import read_yaml
from mountaincar_ppo.envs.mountain_car import TARGET_RETURN
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.reports.grouping import get_training_curve
from mountaincar_ppo.reports.statistics import (
    MIN_SEEDS_FOR_EQUIVALENCE,
    Estimate,
    bootstrap_statistic,
    compute_moving_average,
    find_steps_to_return,
    is_within_range,
)
from mountaincar_ppo.reports.success_criteria import SOLVED_SUCCESS_RATE
from mountaincar_ppo.runs.run import Run

HOLDS, DOES_NOT_HOLD, INCONCLUSIVE = OUTCOMES = ("holds", "does not hold", "inconclusive")
N_EARLY_STEPS = 30_000
N_EARLY_EPISODES = 10
N_LATE_EPISODES = 50

# Indexed by variant name, seed index and metric name.
MetricsByVariant = Mapping[str, Sequence[Mapping[str, float]]]


class Metric(NamedTuple):
    """How a metric is displayed in the report."""

    label: str
    description: str
    format_spec: str = ".2f"


# The keys are also the columns of runs.csv.
METRICS = {
    "score": Metric("Final return", "the mean return of the final policy over 100 episodes"),
    "success": Metric(
        "Success rate", "the fraction of the final policy's episodes that reach the goal"
    ),
    "length": Metric("Episode length", "the mean episode length of the final policy", ".1f"),
    "early_return": Metric(
        "Early return", f"the mean return of the first {N_EARLY_EPISODES} training episodes"
    ),
    "late_return": Metric(
        "Late return", f"the mean return of the last {N_LATE_EPISODES} training episodes"
    ),
    "late_share_within_100": Metric(
        "Success rate within 100 steps",
        f"the fraction of the last {N_LATE_EPISODES} training episodes that reach the goal within"
        " 100 steps",
    ),
    "raw_return_without_goal": Metric(
        "Raw return of failed episodes",
        "the mean raw return of the training episodes that do not reach the goal",
    ),
    "steps_to_70": Metric(
        "Steps to a return of 70",
        "the first timestep at which the 10-episode moving average of the training return reaches"
        " 70, or the whole budget if it never does",
        ",.0f",
    ),
    "relapse": Metric(
        "Maximum drawdown",
        "the largest drop of the 10-episode moving average from its running maximum. It mostly"
        " reflects the variance before the policy has converged",
    ),
    "early_relapse": Metric(
        "Maximum early drawdown",
        f"the largest drop of the 10-episode moving average in the first {N_EARLY_STEPS:,} steps",
    ),
    "relapse_after_70": Metric(
        "Maximum late drawdown",
        "the largest drop of the 10-episode moving average after it has reached 70. This metric"
        " was chosen after seeing the runs",
    ),
    "ruined": Metric(
        "Failure rate",
        "the fraction of seeds whose final policy has a success rate below"
        f" {SOLVED_SUCCESS_RATE:.0%}",
    ),
    "seconds": Metric(
        "Training time in seconds",
        "wall-clock time, which depends on the machine and its load",
        ".1f",
    ),
}


def compute_metrics(run: Run) -> dict[str, float]:
    """Compute the `METRICS` of one run.

    :param run: A finished run.
    :return: Values by metric name. Returns use the article's task, whatever the training reward.
    """
    evaluation = run.summary.score
    success_rate = evaluation.success_rate or 0.0
    episodes = run.read_episodes()
    steps, returns = get_training_curve(run)
    is_success = episodes["success"] == 1
    is_success_within_100 = is_success & (episodes["length"] <= 100)
    failed_returns = episodes["raw_return"][~is_success]
    return {
        "score": evaluation.shaped_return,
        "success": success_rate,
        "length": evaluation.length,
        "early_return": returns[:N_EARLY_EPISODES].mean(),
        "late_return": returns[-N_LATE_EPISODES:].mean(),
        "late_share_within_100": is_success_within_100[-N_LATE_EPISODES:].mean(),
        "raw_return_without_goal": failed_returns.mean() if len(failed_returns) else np.nan,
        "steps_to_70": min(
            find_steps_to_return(TARGET_RETURN, steps, returns), run.summary.timesteps
        ),
        "relapse": compute_max_drawdown(returns),
        "early_relapse": compute_max_drawdown(returns[steps <= N_EARLY_STEPS]),
        "relapse_after_70": compute_max_drawdown(returns, min_peak=TARGET_RETURN),
        "ruined": float(success_rate < SOLVED_SUCCESS_RATE),
        "seconds": run.summary.train_seconds,
    }


def compute_max_drawdown(returns: Array, window: int = 10, min_peak: float = -np.inf) -> float:
    """Compute the largest drop of the moving average from a running maximum of `min_peak` or more.

    >>> compute_max_drawdown(np.array([0.0, 10, 4, 20, 17]), window=1)
    6.0
    >>> compute_max_drawdown(np.array([0.0, 10, 4, 20, 17]), window=1, min_peak=15)
    3.0
    """
    moving_average = compute_moving_average(returns, window)[window - 1 :]
    peaks = np.maximum.accumulate(moving_average)
    return float((peaks - moving_average).max(initial=0, where=peaks >= min_peak))


class Variant(BaseModel, extra="forbid"):
    """A training configuration that the claims refer to."""

    label: str
    preset: str = "default"
    overrides: dict[str, Any] = {}
    budget_multiplier: int = 1  # of the article's `n_timesteps`


class Criterion(BaseModel, extra="forbid"):
    """Bounds on a metric's mean over seeds, or on its difference from `baseline_variant`."""

    metric: str
    variant: str
    baseline_variant: str | None = None
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def variant_names(self) -> list[str]:
        """The variant, followed by the baseline variant if there is one."""
        return [self.variant, self.baseline_variant] if self.baseline_variant else [self.variant]

    def estimate_mean(self, metrics: MetricsByVariant, confidence: float) -> Estimate:
        """Estimate the mean, or the difference of means, with a bootstrap confidence interval."""
        samples = [[run[self.metric] for run in metrics[name]] for name in self.variant_names]
        baseline_sample = samples[1] if self.baseline_variant else None
        return bootstrap_statistic(np.mean, samples[0], baseline_sample, confidence)

    def is_met(self, metrics: MetricsByVariant, estimate: Estimate) -> bool | None:
        """Return whether the interval is within the bounds, or None if that is inconclusive."""
        if min(len(metrics[name]) for name in self.variant_names) < MIN_SEEDS_FOR_EQUIVALENCE:
            return None
        return is_within_range(estimate, self.at_least, self.at_most)

    def describe_bounds(self) -> str:
        """Describe the bounds in one sentence."""
        bounds = []
        if math.isfinite(self.at_least):
            bounds.append(f"at least {self.at_least:,g}")
        if math.isfinite(self.at_most):
            bounds.append(f"at most {self.at_most:,g}")
        if not bounds:
            return "Exploratory: it does not affect the verdict."
        return f"The claim requires {' and '.join(bounds)}."


class Claim(BaseModel, extra="forbid"):
    """A statement in the article, and the criteria that test it."""

    text: str
    criteria: list[Criterion]
    exploratory_criteria: list[Criterion] = []  # reported, with no effect on the outcome

    @property
    def all_criteria(self) -> list[Criterion]:
        """The `criteria`, followed by the `exploratory_criteria`."""
        return [*self.criteria, *self.exploratory_criteria]

    def evaluate_criteria(
        self, metrics: MetricsByVariant, confidence: float
    ) -> tuple[str, list[Estimate]]:
        """Test the claim.

        :param metrics: Metrics of every run of the variants that the criteria name.
        :param confidence: Confidence level of each interval.
        :return: One of `OUTCOMES`, and an estimate for each of `all_criteria`.
        """
        estimates = [
            criterion.estimate_mean(metrics, confidence) for criterion in self.all_criteria
        ]
        results = [
            criterion.is_met(metrics, estimate)
            for criterion, estimate in zip(self.criteria, estimates, strict=False)
        ]
        if False in results:
            return DOES_NOT_HOLD, estimates
        if None in results:
            return INCONCLUSIVE, estimates
        return HOLDS, estimates


class ClaimSuite(BaseModel, extra="forbid"):
    """The contents of claims.yml."""

    variants: dict[str, Variant]
    ablation_sequence: dict[str, str]  # legend label by variant name
    claims: list[Claim]

    @property
    def n_tests(self) -> int:
        """The number of hypothesis tests, excluding exploratory criteria."""
        return sum(len(claim.criteria) for claim in self.claims)

    @property
    def confidence(self) -> float:
        """The Bonferroni-corrected level of each interval, for 95% simultaneous coverage."""
        return 1 - 0.05 / self.n_tests

    def select_claims(self, numbers: Sequence[int]) -> dict[int, Claim]:
        """Select claims by number.

        :param numbers: Claim numbers, starting at 1. If empty, all claims are selected.
        :return: Claims by number, in ascending order.
        :raises InputError: If a number is out of range.
        """
        claims = dict(enumerate(self.claims, start=1))
        for number in numbers:
            if number not in claims:
                raise InputError(f"claim must be between 1 and {len(claims)}, got {number!r:.20}")
        return {number: claims[number] for number in sorted(numbers or claims)}

    def format_evidence(self, criterion: Criterion, estimate: Estimate) -> str:
        """Format a criterion's estimate and bounds for the report."""
        metric = METRICS[criterion.metric]
        subject = f"{metric.label} with {self.variants[criterion.variant].label}"
        if criterion.baseline_variant:
            subject += f", minus that with {self.variants[criterion.baseline_variant].label}"
        return f"{subject}: {estimate:{metric.format_spec}}. {criterion.describe_bounds()}"

    def get_preset(self, claim: Claim) -> str:
        """Return the name of the preset that `claim` is tested on."""
        return self.variants[claim.criteria[0].variant].preset


def load_claim_suite() -> ClaimSuite:
    """Load and validate the bundled claims.yml."""
    return validate_model(ClaimSuite, read_yaml(Path(__file__).with_name("claims.yml")))
