"""Several checks on each profiled script. benchmarks/flaws.py runs the full matrix."""

import pytest

from tests.helpers import ROOT
from tests.script_checker.helpers import copy_benchmark_script, copy_script, run_checks

pytestmark = pytest.mark.usefixtures("minimal_probe_runs")


@pytest.mark.parametrize(
    ("style", "flags", "expected"),
    [
        (
            "discrete",
            "",
            {"timeout": "pass", "entropy": "pass", "action_bounds": "n/a", "autoreset": "n/a"},
        ),
        ("discrete", "timeout entropy", {"timeout": "fail", "entropy": "fail"}),
        ("full_batch", "clipped_sample", {"first_ratio": "pass", "clipped_sample": "fail"}),
        ("vectorized", "autoreset", {"autoreset": "fail", "clipped_sample": "pass"}),
        ("vectorized", "next_step", {"autoreset": "pass", "entropy": "n/a"}),
        ("stock_sb3", "", {"timeout": "pass", "action_bounds": "pass"}),
    ],
)
def test_benchmark_script_statuses(style, flags, expected):
    results = run_checks(copy_benchmark_script(style), flags, *expected)
    assert [result.status for result in results] == list(expected.values()), results


def test_example_passes_exact_checks():
    replacements = {"2048, 10": "100, 2", "= 300,": "= 30,"}
    path = copy_script(ROOT / "examples" / "ppo_from_scratch.py", replacements)
    results = run_checks(path, "", "timeout", "first_ratio", "action_bounds")
    assert [result.status for result in results] == ["pass"] * 3, results
