import math

import numpy as np
import pytest

from mountaincar_ppo.reports.statistics import (
    bootstrap_statistic,
    compute_iqm,
    estimate_mean,
    estimate_proportion,
    find_steps_to_return,
)


def test_iqm_trims_lowest_and_highest_quarter():
    assert bootstrap_statistic(compute_iqm, [99, -30, 80, 82]).value == 81


def test_proportion_uses_wilson_interval():
    # At 100%, the lower bound is n / (n + z²).
    assert estimate_proportion(10, 10) == pytest.approx((1, 10 / (10 + 1.96**2), 1), abs=1e-4)


def test_bootstrap_difference_matches_normal_interval():
    values, baseline = np.random.default_rng(1).normal([[5], [2]], [[2], [1]], (2, 400))
    difference = values.mean() - baseline.mean()
    half_width = 1.96 * math.sqrt((values.var() + baseline.var()) / 400)
    estimate = bootstrap_statistic(np.mean, values, baseline=baseline)
    assert estimate == pytest.approx(
        (difference, difference - half_width, difference + half_width), abs=0.01
    )
    assert estimate == bootstrap_statistic(
        np.mean, values[::-1], baseline=baseline
    )  # order-invariant


def test_interval_is_omitted_below_five_seeds():
    assert f"{bootstrap_statistic(np.mean, [1, 3, 3, 5]):.1f}" == "3.0"
    assert f"{estimate_mean([1, 3, 3, 5]):.1f}" == "3.0"


def test_steps_to_return_requires_full_window():
    steps, returns = 100 * np.arange(1, 15), np.array([90.0, -30, -30] + [90] * 11)
    assert find_steps_to_return(70, steps, returns) == 1200  # the first window with a single -30
    assert find_steps_to_return(70, steps[:9], np.full(9, 90.0)) == math.inf
    assert find_steps_to_return(95, steps, returns) == math.inf


def test_mean_uses_t_interval():
    half_width = 2.776 * math.sqrt(2.5 / 5)  # Student's t for four degrees of freedom
    assert estimate_mean([1, 2, 3, 4, 5]) == pytest.approx(
        (3, 3 - half_width, 3 + half_width), abs=1e-3
    )
