import pytest

from tests.script_checker.helpers import TINY_PPO, copy_benchmark_script, copy_script, run_checks

pytestmark = pytest.mark.usefixtures("minimal_probe_runs")


@pytest.mark.parametrize(
    ("flags", "status", "evidence"),
    [
        ("normalizer zero_critic", "pass", "limit of 50 steps"),
        ("normalizer timeout", "fail", "final observation is ignored"),
        ("unnamed_normalizer", "unknown", "possibly in a normalizer"),
        ("unnamed_normalizer timeout", "fail", "truncated or terminated"),
        ("unseeded timeout", "unknown", "unseeded"),
    ],
)
def test_timeout_check(flags, status, evidence):
    (result,) = run_checks(TINY_PPO, flags, "timeout")
    assert result.status == status, result.evidence
    assert evidence in result.evidence


@pytest.mark.parametrize(("mask", "status"), [("dones", "fail"), ("terminals", "pass")])
def test_bootstrap_at_rollout_end_does_not_cover_other_truncations(mask, status):
    replacements = {"50, 140": "20, 100", "= columns": f"= columns; terminals[:-1] = {mask}[:-1]"}
    (result,) = run_checks(copy_benchmark_script("discrete", replacements), "", "timeout")
    assert result.status == status, result.evidence
    assert ("within a rollout" in result.evidence) == (status == "fail")


def test_thresholded_reward_shaping_is_not_mistaken_for_bootstrapping():
    # Episodes that end one step early then all end at the same index of the observation cycle.
    replacements = {", 50)": ", 20)", "(not terminated)": "(abs(observation[0]) > 0.5)"}
    (result,) = run_checks(copy_script(TINY_PPO, replacements), "timeout pendulum", "timeout")
    assert result.status == "fail", result.evidence
