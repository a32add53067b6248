import pytest

from mountaincar_ppo.script_checker import profiling
from mountaincar_ppo.script_checker.checks.episode_boundary import create_leak_probe_factory
from mountaincar_ppo.script_checker.checks.learning import (
    CORRELATED_NOISE_REASON,
    measure_policy_shift,
)
from tests.script_checker.helpers import TINY_PPO, copy_benchmark_script, create_profile, run_checks


@pytest.mark.parametrize(
    ("flags", "status", "evidence"),
    [
        ("short wrong_sign", "unknown", "exited, after 300 steps"),
        ("wrong_sign", "fail", "shifts away from it"),
        ("skips_short_episodes wrong_sign", "fail", "shifts away from it"),
        ("early_rewards", "fail", "shifts away from it"),
        ("late_rewards", "fail", "one step late"),
    ],
)
def test_learns_check(flags, status, evidence):
    (result,) = run_checks(TINY_PPO, flags, "learns")
    assert result.status == status, result.evidence
    assert evidence in result.evidence


@pytest.mark.parametrize(
    ("flags", "replacements"),
    [("detached", {}), ("", {"optimizer.step()": "", "range(2000)": "range(7)"})],
    ids=["detached_log_probability", "short_script_without_optimizer_step"],
)
def test_learns_check_fails_if_updates_have_no_effect(flags, replacements, monkeypatch):
    monkeypatch.setattr(profiling, "MAX_INEFFECTIVE_UPDATES", 12)
    (result,) = run_checks(copy_benchmark_script("discrete", replacements), flags, "learns")
    assert result.status == "fail", result.evidence
    assert "learns nothing" in result.evidence


def test_policy_shift_is_inconclusive_with_correlated_noise():
    profile = create_profile(TINY_PPO, "correlated_noise")
    shift = measure_policy_shift(profile, create_leak_probe_factory(0.25))
    assert (shift.direction, shift.inconclusive_reason) == (0, CORRELATED_NOISE_REASON)
