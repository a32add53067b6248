import numpy as np
import pytest

from mountaincar_ppo.reports.comparison_tables import assess_equivalence


@pytest.mark.parametrize(
    ("shift", "half_range", "n_seeds", "expected_outcome"),
    [
        (0.5, 1, 40, "equivalent"),
        (5, 1, 40, "different"),
        (0, 30, 40, "not enough evidence"),  # includes zero, but exceeds the margin
        (0, 0.01, 9, "not enough evidence"),
    ],
)
def test_equivalence_requires_interval_within_margin(shift, half_range, n_seeds, expected_outcome):
    values = half_range * np.linspace(-1, 1, n_seeds)
    difference, outcome = assess_equivalence(values + shift, values, margin=2)
    assert (difference.value, outcome) == (pytest.approx(shift), expected_outcome)
