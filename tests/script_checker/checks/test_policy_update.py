from dataclasses import replace

import pytest

from mountaincar_ppo.script_checker.checks import CHECKS
from mountaincar_ppo.script_checker.checks.episode_boundary import measure_control_response
from tests.helpers import SEED
from tests.script_checker.helpers import (
    SHORT_RUN,
    TINY_PPO,
    copy_benchmark_script,
    create_profile,
    find_location,
    run_checks,
    run_script,
)

pytestmark = pytest.mark.usefixtures("minimal_probe_runs")


@pytest.mark.parametrize(
    ("flags", "status", "evidence"),
    [("unclipped", "fail", "out of bounds"), ("unclipped pendulum", "pass", "without a penalty")],
)
def test_action_bounds_check(flags, status, evidence):
    (result,) = run_checks(TINY_PPO, flags, "action_bounds")
    assert result.status == status, result.evidence
    assert evidence in result.evidence


def test_first_ratio_check_is_unknown_without_torch():
    (result,) = run_checks(TINY_PPO, "short", "first_ratio")
    assert result.status == "unknown"
    assert "no gradient with torch" in result.evidence


def test_first_ratio_check_locates_stale_policy():
    path = copy_benchmark_script("episodic")
    (result,) = run_checks(path, "stale_policy", "first_ratio")
    assert result.status == "fail", result.evidence
    assert f"At {find_location(path, 'torch.clip(')}," in result.evidence
    assert "in 2 of 3 updates" in result.evidence


def test_broadcast_is_located_and_fixed_for_other_checks():
    path = copy_benchmark_script("vectorized")
    profile = create_profile(path, "broadcast")
    result = CHECKS["first_ratio"].run(profile)
    assert result.status == "fail"
    location = find_location(path, "advantage * ratio")
    assert f"At {location}, shapes (50, 1) and (50,)" in result.evidence
    # With the broadcast, every sample would get the same advantage.
    assert measure_control_response(profile, SEED)


def insert_early_step(network, optimizer_index):
    """Return a source replacement that steps an optimizer before the ratio is first computed."""
    loop = "    for _epoch in range(8):\n"
    step = f"    {network}(states).sum().backward()\n    optimizers[{optimizer_index}].step()\n"
    return {loop: step + loop}


@pytest.mark.parametrize(
    ("flags", "replacements", "status", "evidence"),
    [
        ("stale_policy", insert_early_step("critic", 1), "fail", "in 2 of 3 updates"),
        ("", insert_early_step("actor.mean", 0), "unknown", "an earlier optimizer step"),
    ],
    ids=["critic", "actor"],
)
def test_only_policy_step_explains_ratio(flags, replacements, status, evidence):
    (result,) = run_checks(copy_benchmark_script("episodic", replacements), flags, "first_ratio")
    assert result.status == status, result.evidence
    assert evidence in result.evidence


@pytest.mark.parametrize(("flags", "status"), [("", "pass"), ("stale_policy", "fail")])
def test_first_ratio_check_finds_clamp_in_log_space(flags, status):
    replacements = {
        "ratio = actor(states).log_prob(actions).exp() / old_log_probs.exp()": (
            "log_ratio = actor(states).log_prob(actions) - old_log_probs; ratio = log_ratio.exp()"
        ),
        "torch.clip(ratio, 1 - 0.2, 1 + 0.2)": (
            "log_ratio.clamp(*torch.tensor([-0.2, 0.2]).log1p()).exp()"
        ),
        # These bounds also satisfy exp(low) + exp(high) = 2, but do not clamp a ratio.
        "self.log_std.exp()": "self.log_std.clamp(-20, np.log(2)).exp()",
    }
    path = copy_benchmark_script("episodic", replacements)
    (result,) = run_checks(path, flags, "first_ratio")
    assert result.status == status, result.evidence
    assert f"At {find_location(path, 'log_ratio.clamp(')}," in result.evidence


@pytest.mark.parametrize(("size", "is_reported"), [(3, False), (5, True)])
def test_broadcast_is_reported_for_any_batch_longer_than_action_axis(script, size, is_reported):
    path = script(f"""
        import gymnasium as gym, torch
        env = gym.make("MountainCar-v0")
        torch.ones({size}, 1, requires_grad=True) - torch.ones({size})
        """)
    trace = run_script(path, config=replace(SHORT_RUN, record_updates=True))
    assert bool(trace.broadcast_message) == is_reported
