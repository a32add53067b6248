"""The `episode_boundary` and `autoreset` checks, which find the samples credited with a reward.

The impulse response of the advantages is exact, but needs torch. Two runs with frozen networks get
one reward with opposite signs, so a reward normalizer has the same scale in both. The policy shift
works with any library, and also detects a leak through the critic.
"""

from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.script_checker.checks.learning import (
    MIN_LARGE_ROLLOUT_STEPS,
    N_SEEDS,
    PolicyShift,
    ProbeFactory,
    can_learn_from_short_episodes,
    check_learning,
    measure_policy_shift,
)
from mountaincar_ppo.script_checker.probe_envs import (
    FIRST_EPISODE_LENGTH,
    ROUND_LENGTH,
    CreditAssignmentProbe,
    DelayedReward,
    ImpulseRewardProbe,
    ProbeRunConfig,
    create_delayed_rewards,
)
from mountaincar_ppo.script_checker.profiling import (
    FALLBACK_EPISODE_LENGTH,
    STEP_BUDGETS,
    ScriptProfile,
)
from mountaincar_ppo.script_checker.results import NEEDS_TORCH, Check, CheckResult, skip_check
from mountaincar_ppo.script_checker.trace import Trace

CONTROL_STEP = 2  # Some normalizers map the first reward to the same value for either sign.
CREDIT_THRESHOLD = 0.45  # of the maximum change; with a leak and γλ = 0.7, three samples exceed it
MIN_LEAKED_SAMPLES = 3  # Two may be the rewarded step and Gymnasium's autoreset step.
MAX_EXTENDED_UPDATES, MAX_EXTENDED_STEPS = 5, 12_000
NO_LEAK_EVIDENCE = "No credit crosses an episode boundary"


class ImpulseResponse(NamedTuple):
    trace: Trace
    advantage_changes: list[Array]  # per minibatch

    @property
    def max_change(self) -> float:
        return max((float(abs(change).max()) for change in self.advantage_changes), default=0.0)

    def count_credited_samples(self, reference_change: float | None = None) -> list[int]:
        """Count, per minibatch, the changes above `CREDIT_THRESHOLD` × `reference_change`."""
        threshold = CREDIT_THRESHOLD * (reference_change or self.max_change)
        return [int((abs(change) > threshold).sum()) for change in self.advantage_changes]


def check_episode_boundary(profile: ScriptProfile) -> CheckResult:
    """Check that no reward is credited to an action of the previous episode."""
    if profile.inconclusive_reason:
        return CheckResult("unknown", profile.inconclusive_reason)
    exact = _check_advantages(profile)
    if exact and exact.status == "fail" and check_learning(profile).status == "fail":
        return CheckResult("unknown", "Fix `learns` first: a reward stored early resembles a leak.")
    if exact and (exact.status == "fail" or profile.first_update_step < MIN_LARGE_ROLLOUT_STEPS):
        return exact
    statistical = _check_policy_shift(profile, critic_only=bool(exact))
    if exact and statistical.status != "fail":
        return exact
    return statistical


def check_autoreset(profile: ScriptProfile) -> CheckResult:
    """Check that the loss excludes the step on which Gymnasium resets an environment."""
    if not profile.trace.n_reset_steps:
        return skip_check("the script takes no autoreset step")
    if profile.inconclusive_reason:
        return CheckResult("unknown", profile.inconclusive_reason)
    if not profile.trace.losses:
        return NEEDS_TORCH
    control = measure_control_response(profile, profile.config.seed)
    if not control:
        return CheckResult("unknown", "The advantages could not be attributed to single rewards.")
    response = measure_impulse_response(profile, None, profile.config.seed)
    if not response.trace.n_reset_steps:
        return CheckResult("unknown", "On this probe, the script took no autoreset step.")
    if sum(response.count_credited_samples(control.max_change)):
        return CheckResult(
            "fail", "A reward on the autoreset step changes an advantage in the loss."
        )
    return CheckResult("pass", "A reward on the autoreset step changes no advantage in the loss.")


def measure_impulse_response(
    profile: ScriptProfile, episode_index: int | None, seed: int, step: int = 1
) -> ImpulseResponse:
    """Measure how the advantages change with a reward at `step` of episode `episode_index`.

    An `episode_index` of None selects the first autoreset step.
    """
    training = profile.training_sites[0]
    termination_step = None if training.time_limit else FALLBACK_EPISODE_LENGTH
    probe = ImpulseRewardProbe(episode_index, training.site, termination_step, step)
    config = ProbeRunConfig(probe, seed, STEP_BUDGETS[-1])  # The next update ends the run.
    positive, negative = profile.runner.get_traces(*config.with_both_signs())
    changes = []
    for advantages, other_advantages in zip(positive.advantages, negative.advantages, strict=False):
        if advantages.shape == other_advantages.shape:
            changes.append(_compute_advantage_change(advantages, other_advantages))
    return ImpulseResponse(positive, changes)


def measure_control_response(profile: ScriptProfile, seed: int) -> ImpulseResponse | None:
    """Measure the response to a reward that only the first `CONTROL_STEP` steps precede.

    Return None if more samples appear to be credited, which would invalidate other responses.
    """
    if not profile.trace.losses:
        return None
    response = measure_impulse_response(profile, 0, seed, CONTROL_STEP)
    counts = [count for count in response.count_credited_samples() if count]
    return response if counts and np.mean(counts) < CONTROL_STEP + 0.5 else None


def create_leak_probe_factory(reward_weight: float, truncate: bool = False) -> ProbeFactory:
    """Reward each action by `reward_weight`, and penalize it by 1 in the next episode."""
    penalties = tuple(DelayedReward(step, ROUND_LENGTH - step, -1) for step in range(ROUND_LENGTH))
    rewards = create_delayed_rewards(0, reward_weight) + penalties
    return lambda _seed: CreditAssignmentProbe(rewards, truncate=truncate)


def _compute_advantage_change(advantages: Array, other_advantages: Array) -> Array:
    """Return the difference, less the minibatch normalization offset. Masked samples stay 0."""
    change: Array = np.nan_to_num(advantages - other_advantages)
    is_unmasked = (advantages != 0) | (other_advantages != 0)
    if is_unmasked.sum() > 2:
        change[is_unmasked] -= np.median(change[is_unmasked])
    return change


def _check_advantages(profile: ScriptProfile) -> CheckResult | None:
    """Look for a leak in the impulse responses. Return None if they cannot be measured."""
    first_seed = profile.config.seed
    control = measure_control_response(profile, first_seed)
    if not control:
        return None
    site, time_limit, _ = profile.training_sites[0]
    first_episode = next(episode for episode in control.trace.episodes if episode.site == site)
    boundaries = []
    if first_episode.length == FIRST_EPISODE_LENGTH:  # The script resets on termination.
        boundaries.append("a termination")
    if time_limit:
        boundaries.append(f"the time limit of {time_limit:,} steps")

    for episode_index, boundary in enumerate(boundaries, start=1):
        count = _count_credited_steps(profile, episode_index, first_seed)
        if not count:
            return None
        # Minibatches sampled with replacement can inflate the count of a single seed.
        other_seeds = range(first_seed + 1, first_seed + N_SEEDS)
        other_counts = map(partial(_count_credited_steps, profile, episode_index), other_seeds)
        if count == 2 and not profile.trace.n_reset_steps:
            # A mask that is off by one leaks to one step. Nothing precedes the first episode.
            is_calibrated = _count_credited_steps(profile, 0, first_seed) == 1
            has_leak = is_calibrated and all(other == count for other in other_counts)
        else:
            has_leak = all(each >= MIN_LEAKED_SAMPLES for each in chain([count], other_counts))
        if has_leak:
            return CheckResult(
                "fail",
                f"A reward on an episode's first step raises the advantages of about"
                f" {count:.0f} steps instead of one. It leaks across {boundary}.",
            )
    if not boundaries:
        return None
    return CheckResult("pass", f"{NO_LEAK_EVIDENCE}, at {' or at '.join(boundaries)}.")


def _count_credited_steps(profile: ScriptProfile, episode_index: int, seed: int) -> float:
    """Count the samples per epoch that are credited with the first reward of an episode."""
    control = measure_control_response(profile, seed)
    if not control:
        return 0
    n_epochs = sum(control.count_credited_samples()) / CONTROL_STEP
    response = measure_impulse_response(profile, episode_index, seed)
    return sum(response.count_credited_samples()) / n_epochs


def _check_policy_shift(profile: ScriptProfile, critic_only: bool) -> CheckResult:
    """Look for a leak in the policy's response to a penalty in the next episode."""
    if check_learning(profile).status != "pass":  # The shift would be random.
        return CheckResult("unknown", "This probe needs a script that passes `learns`.")
    if not can_learn_from_short_episodes(profile):
        return CheckResult("unknown", "This probe needs a script that learns from 3-step episodes.")
    n_updates = max(1, min(MAX_EXTENDED_UPDATES, MAX_EXTENDED_STEPS // profile.first_update_step))

    def measure_with_retry(create_probe: ProbeFactory) -> PolicyShift:
        """Retry with more updates, since one barely moves an output layer initialized near 0."""
        shift = measure_policy_shift(profile, create_probe)
        if shift.direction or shift.inconclusive_reason:
            return shift
        return measure_policy_shift(profile, create_probe, n_updates)

    shifts = {}
    if not critic_only:
        shift = shifts["across a termination"] = measure_with_retry(create_leak_probe_factory(0.25))
        if shift.direction > 0:
            shift = measure_with_retry(create_leak_probe_factory(0.25, truncate=True))
            if shift.shifts:  # A script that counts steps itself may ignore `truncated`.
                shifts["across a truncation"] = shift
    # A leak through the next value alone is weak, and the critic must first learn the penalty.
    if all(shift.has_large_rollouts and shift.direction > 0 for shift in shifts.values()):
        create_probe = create_leak_probe_factory(0.05)
        shift = measure_policy_shift(profile, create_probe, n_updates)
        shifts["through the next value"] = shift
    for leak_path, shift in shifts.items():
        if shift.direction <= 0:
            return shift.to_result(
                "The policy avoids a rewarded action that is penalized only in the next episode",
                f"The penalty leaks {leak_path}.",
            )
    return CheckResult("pass", f"{NO_LEAK_EVIDENCE}: a penalty in the next episode is ignored.")


EPISODE_BOUNDARY = Check(
    "episode_boundary",
    check_episode_boundary,
    why="An action cannot affect the next episode, but is credited with that episode's rewards.",
    fix="Reset the discounted sum wherever an episode ends: at `terminated`, at `truncated`, and at"
    " your loop's step limit. After a termination the next value is 0, not V(reset observation).",
)
AUTORESET = Check(
    "autoreset",
    check_autoreset,
    why="Since Gymnasium 1.0, the step after an episode's end ignores its action and only resets."
    " Training on it adds a false transition from the final state to an initial state.",
    fix="Exclude the step after each `terminated` or `truncated` from the loss, or create the"
    ' vector environment with `autoreset_mode="SameStep"`.',
)
