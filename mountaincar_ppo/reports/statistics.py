"""Confidence intervals and hypothesis tests over seeds, and smoothing of training curves."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
import scipy  # Imports the slow scipy.stats lazily.
from numpy.typing import ArrayLike

from mountaincar_ppo.numerics.arrays import Array

N_RESAMPLES = 20_000
MIN_SEEDS_FOR_INTERVAL = 5  # With fewer, the range of the seeds is more informative.
MIN_SEEDS_FOR_EQUIVALENCE = 10  # With fewer, a bootstrap interval has poor coverage.


class Estimate(NamedTuple):
    """A point estimate and its confidence interval. The bounds are NaN with too few seeds."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        interval = "" if math.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{interval}"


def compute_iqm(values: ArrayLike, axis: int = -1) -> Any:
    """Compute the interquartile mean: the mean of the middle 50% (Agarwal et al., 2021)."""
    # Equivalent to `scipy.stats.trim_mean`, whose import would slow down small reports.
    sorted_values = np.moveaxis(np.sort(values, axis), axis, 0)
    n_trimmed = len(sorted_values) // 4
    return sorted_values[n_trimmed : len(sorted_values) - n_trimmed].mean(axis=0)


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Estimate the mean with a 95% t-interval, which is wider than a bootstrap's for few seeds."""
    mean = fmean(values)
    n = len(values)
    if n < MIN_SEEDS_FOR_INTERVAL:
        return Estimate(mean, math.nan, math.nan)
    half_width = float(scipy.special.stdtrit(n - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(n))
    return Estimate(mean, mean - half_width, mean + half_width)


def is_significantly_higher(
    values: Sequence[float], baseline: Sequence[float], alpha: float
) -> bool:
    """Return whether `values` has the higher mean, by a two-sided Welch's test at level `alpha`."""
    if min(len(values), len(baseline)) < 2 or fmean(values) <= fmean(baseline):
        return False
    sample_stats = fmean(values), stdev(values), len(values)
    baseline_stats = fmean(baseline), stdev(baseline), len(baseline)
    with np.errstate(divide="ignore"):
        result = scipy.stats.ttest_ind_from_stats(*sample_stats, *baseline_stats, equal_var=False)
    return bool(result.pvalue < alpha)


def bootstrap_statistic(
    statistic: Callable[..., Any],
    values: ArrayLike,
    baseline: ArrayLike | None = None,
    confidence: float = 0.95,
) -> Estimate:
    """Estimate a statistic, or a difference of statistics, with a seeded percentile bootstrap.

    :param statistic: A function of a sample that accepts `axis`.
    :param values: One value per seed.
    :param baseline: If given, an independent sample whose statistic is subtracted.
    :param confidence: Confidence level of the interval.
    :return: The estimate. Its bounds are NaN with fewer than `MIN_SEEDS_FOR_INTERVAL` values.
    """

    def compute_difference(first: ArrayLike, *rest: ArrayLike, axis: int = -1) -> Any:
        return statistic(first, axis=axis) - sum(statistic(sample, axis=axis) for sample in rest)

    # Sorting makes the interval independent of the order of the seeds.
    samples = [np.sort(np.asarray(data, float)) for data in (values, baseline) if data is not None]
    value = float(compute_difference(*samples))
    if min(map(len, samples)) < MIN_SEEDS_FOR_INTERVAL:
        return Estimate(value, math.nan, math.nan)
    result = scipy.stats.bootstrap(
        samples,
        compute_difference,
        n_resamples=N_RESAMPLES,
        batch=2000,
        confidence_level=confidence,
        method="percentile",
        rng=0,
    )
    return Estimate(value, *map(float, result.confidence_interval))


def estimate_proportion(count: int, n: int) -> Estimate:
    """Estimate `count / n` with a 95% Wilson interval, which is also valid at 0% and 100%."""
    interval = scipy.stats.binomtest(count, n).proportion_ci(method="wilson")
    return Estimate(count / n, *map(float, interval))


def is_within_range(estimate: Estimate, low: float, high: float) -> bool | None:
    """Return True if the interval is inside [low, high], False if it is outside, else None."""
    if low <= estimate.low and estimate.high <= high:
        return True
    if estimate.high < low or estimate.low > high:
        return False
    return None


def compute_moving_average(values: Array, window: int = 10) -> Array:
    """Compute the trailing moving average. The first `window - 1` windows are partial."""
    sums = np.cumsum(values)
    sums[window:] = sums[window:] - sums[:-window]
    return np.asarray(sums / np.minimum(np.arange(1, len(values) + 1), window))


def find_steps_to_return(target: float, steps: Array, returns: Array, window: int = 10) -> float:
    """Return the first step at which a full window's mean reaches `target`, or infinity."""
    has_reached = compute_moving_average(returns, window) >= target
    has_reached[: window - 1] = False
    return float(steps[has_reached][0]) if has_reached.any() else math.inf
