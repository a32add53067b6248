import pytest

from mountaincar_ppo.script_checker.checks import episode_boundary
from mountaincar_ppo.script_checker.checks.episode_boundary import (
    measure_control_response,
    measure_impulse_response,
)
from mountaincar_ppo.script_checker.results import CheckResult
from tests.helpers import SEED
from tests.script_checker.helpers import TINY_PPO, copy_benchmark_script, create_profile, run_checks


@pytest.fixture
def exact_check_only(minimal_probe_runs, monkeypatch):
    """Skip the runs of `learns`, with which a failing check rules out rewards stored early."""
    monkeypatch.setattr(episode_boundary, "check_learning", lambda *_: CheckResult("pass", ""))


@pytest.mark.parametrize(
    ("flags", "status", "evidence"),
    [
        ("one_step custom_goal_reward", "pass", "No credit crosses"),
        ("leak", "fail", "across a termination"),
        ("timeout_leak", "fail", "across a truncation"),
    ],
)
def test_episode_boundary_check_without_torch(flags, status, evidence):
    (result,) = run_checks(TINY_PPO, flags, "episode_boundary")
    assert result.status == status, result.evidence
    assert evidence in result.evidence


@pytest.mark.usefixtures("exact_check_only")
def test_episode_boundary_check_detects_leak_at_loop_limit():
    (result,) = run_checks(copy_benchmark_script("discrete"), "limit_leak", "episode_boundary")
    assert result.status == "fail", result.evidence
    assert "across the time limit of 50 steps" in result.evidence


@pytest.mark.usefixtures("minimal_probe_runs")
def test_impulse_response_of_correct_script_stops_at_both_boundaries():
    profile = create_profile(copy_benchmark_script("discrete"))
    n_epochs = 5
    control = measure_control_response(profile, SEED)
    assert sum(control.count_credited_samples()) == 2 * n_epochs
    for episode_index in (1, 2):
        response = measure_impulse_response(profile, episode_index, SEED)
        assert sum(response.count_credited_samples()) == n_epochs


@pytest.mark.parametrize(
    ("replacements", "status"),
    [({"1 - dones[t]": "1 - dones[t + 1]"}, "fail"), ({"0.98, 0.95": "0.98, 0.0"}, "pass")],
    ids=["mask_off_by_one", "one_step_advantages"],
)
@pytest.mark.usefixtures("exact_check_only")
def test_leak_to_single_step_is_detected(replacements, status):
    (result,) = run_checks(copy_benchmark_script("discrete", replacements), "", "episode_boundary")
    assert result.status == status, result.evidence
