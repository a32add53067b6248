"""The `learns` check, and the measurement of how a reward shifts the policy.

Two runs share all random numbers, and receive rewards of opposite signs. The difference between
their actions has no sampling noise, no initial bias, and little of the script's reward shaping.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mountaincar_ppo.script_checker.probe_envs import (
    OBSERVATION_CYCLE,
    ROUND_LENGTH,
    CreditAssignmentProbe,
    ProbeRunConfig,
    create_delayed_rewards,
)
from mountaincar_ppo.script_checker.profiling import (
    FALLBACK_EPISODE_LENGTH,
    ScriptProfile,
    format_no_learning_reason,
)
from mountaincar_ppo.script_checker.results import Check, CheckResult
from mountaincar_ppo.script_checker.trace import Trace

MEASUREMENT_STEPS, MIN_RUN_STEPS, MAX_RUN_UPDATES = 400, 2_000, 60
MIN_STANDARD_ERRORS, MIN_MEASURED_ACTIONS = 4, 20
# A check fails only if this many seeds all shift the wrong way. Small rollouts are noisier.
N_SEEDS, N_SEEDS_FOR_SMALL_ROLLOUTS, MIN_LARGE_ROLLOUT_STEPS = 3, 5, 256
MAX_NOISE_AUTOCORRELATION = 0.2
CORRELATED_NOISE_REASON = (
    "The exploration noise is absent, or correlated over several steps as with gSDE, so the probe"
    " cannot determine which action was credited."
)
# Half of each reward is subtracted one step later, so rewards stored early reverse the gradient.
CUE_PROBE = CreditAssignmentProbe(
    create_delayed_rewards(0, 1.0) + create_delayed_rewards(1, -0.5), use_cue=True
)
type ProbeFactory = Callable[[int], CreditAssignmentProbe]  # takes a seed


class PolicyShift(NamedTuple):
    direction: int  # +1 towards the reward, −1 away from it, 0 if inconclusive
    shifts: list[float]  # of the mean action, per seed; 0 if not significant
    inconclusive_reason: str = ""
    has_large_rollouts: bool = False

    def format_shifts(self) -> str:
        return f"mean action shift {', '.join(f'{shift:+.2f}' for shift in self.shifts)}"

    def to_result(self, symptom: str, cause: str) -> CheckResult:
        """Return `fail` with this evidence for a negative shift, or `unknown` for no shift."""
        if self.direction:
            return CheckResult("fail", f"{symptom} ({self.format_shifts()}). {cause}")
        reason = self.inconclusive_reason or f"The seeds disagree ({self.format_shifts()})."
        return CheckResult("unknown", reason)


def check_learning(profile: ScriptProfile) -> CheckResult:
    """Check that the policy shifts towards rewarded actions, and credits the correct step."""
    if profile.updates_have_no_effect:
        return CheckResult(
            "fail",
            f"The script learns nothing: rewards change its loss, but {len(profile.trace.losses)}"
            " updates changed no action. Look for a missing `optimizer.step()`, a detached"
            " log-probability, or an optimizer without the policy's parameters.",
        )
    if profile.inconclusive_reason:
        return CheckResult("unknown", profile.inconclusive_reason)
    probe = replace(CUE_PROBE, episode_length=_select_episode_length(profile))
    cue_shift = measure_policy_shift(profile, lambda _seed: probe, vote_margin=2)
    if cue_shift.direction <= 0:
        return cue_shift.to_result(
            "When the observation indicates the rewarded action, the policy shifts away from it",
            "A sign is wrong, or a buffer is off by one step.",
        )
    create_probe = partial(_create_early_penalty_probe, profile, probe)
    penalty_shift = measure_policy_shift(profile, create_probe)
    if penalty_shift.direction <= 0:
        return penalty_shift.to_result(
            "The policy avoids a rewarded action because of a penalty on the previous step",
            "Rewards are stored one step late.",
        )
    evidence = f"The policy shifts towards the rewarded action ({cue_shift.format_shifts()})."
    return CheckResult("pass", evidence)


def measure_policy_shift(
    profile: ScriptProfile,
    create_probe: ProbeFactory,
    n_updates: int = 1,
    vote_margin: int = 1,
) -> PolicyShift:
    """Measure the direction in which `n_updates` updates shift the policy, by a vote of seeds.

    The vote ends when positive shifts lead by `vote_margin`, or enough seeds are all negative.
    """
    shifts: list[float] = []
    for seed in range(profile.config.seed, profile.config.seed + N_SEEDS_FOR_SMALL_ROLLOUTS):
        probe = create_probe(seed)
        positive, negative = _run_both_signs(profile, probe, seed, n_updates)
        if not probe.use_cue and positive.max_episode_length > ROUND_LENGTH:
            return PolicyShift(0, shifts, "The script does not reset when an episode ends.")
        if (first_difference := positive.find_first_difference(negative)) is None:
            return PolicyShift(0, shifts, format_no_learning_reason(positive))
        shifts.append(_compute_shift(positive, negative, first_difference))
        has_large_rollouts = first_difference >= MIN_LARGE_ROLLOUT_STEPS
        n_positive = sum(shift > 0 for shift in shifts)
        n_negative = sum(shift < 0 for shift in shifts)
        # After any shift that is not positive, one more vote is required.
        required_margin = vote_margin if n_positive == len(shifts) else vote_margin + 1
        if n_positive - n_negative >= required_margin:
            return PolicyShift(+1, shifts, has_large_rollouts=has_large_rollouts)
        if n_negative and _has_correlated_noise(profile):
            return PolicyShift(0, shifts, CORRELATED_NOISE_REASON)
        n_seeds_to_fail = N_SEEDS if has_large_rollouts else N_SEEDS_FOR_SMALL_ROLLOUTS
        if n_negative == len(shifts) >= n_seeds_to_fail:
            return PolicyShift(-1, shifts)
        n_remaining = N_SEEDS_FOR_SMALL_ROLLOUTS - len(shifts)
        if n_negative < len(shifts) and n_positive - n_negative + n_remaining < required_margin:
            break
    return PolicyShift(0, shifts)


def can_learn_from_short_episodes(profile: ScriptProfile) -> bool:
    """Return whether the script resets after `ROUND_LENGTH` steps, and still updates."""
    positive, negative = _run_both_signs(profile, CUE_PROBE, profile.config.seed)
    first_difference = positive.find_first_difference(negative)
    if first_difference is None or positive.max_episode_length > ROUND_LENGTH:
        return False
    return positive.n_steps - first_difference > MIN_MEASURED_ACTIONS


def _select_episode_length(profile: ScriptProfile) -> int:
    """Prefer short episodes, which give a clearer shift unless they make each rollout tiny."""
    positive, negative = _run_both_signs(profile, CUE_PROBE, profile.config.seed)
    rollout_steps = positive.find_first_difference(negative) or 0
    min_rollout_steps = min(profile.first_update_step, MIN_MEASURED_ACTIONS)
    if can_learn_from_short_episodes(profile) and rollout_steps >= min_rollout_steps:
        return ROUND_LENGTH
    return profile.training_sites[0].time_limit or FALLBACK_EPISODE_LENGTH


def _create_early_penalty_probe(
    profile: ScriptProfile, probe: CreditAssignmentProbe, seed: int
) -> CreditAssignmentProbe:
    """Return a probe that rewards each action, and penalizes it more strongly one step earlier.

    Earlier runs with the same `seed` predict the actions.
    """
    positive, negative = _run_both_signs(profile, probe, seed)
    n_steps = min(positive.n_steps, negative.n_steps)
    action_sums = np.add(positive.actions[:n_steps], negative.actions[:n_steps])
    actions = action_sums * positive.cues[:n_steps] / 2
    penalties = [0.0] * n_steps
    previous_steps: dict[int, int] = {}  # by `env_key`
    for episode in positive.episodes:
        for step in episode.step_indices:
            if step >= n_steps:
                break
            if episode.env_key in previous_steps:
                penalties[previous_steps[episode.env_key]] = -float(actions[step])
            previous_steps[episode.env_key] = step
    return replace(probe, rewards=create_delayed_rewards(0, 0.4), extra_rewards=tuple(penalties))


def _run_both_signs(
    profile: ScriptProfile, probe: CreditAssignmentProbe, seed: int, n_updates: int = 1
) -> list[Trace]:
    max_steps = max(n_updates * profile.first_update_step + MEASUREMENT_STEPS, MIN_RUN_STEPS)
    config = ProbeRunConfig(probe, seed, max_steps, MAX_RUN_UPDATES)
    return profile.runner.get_traces(*config.with_both_signs())


def _compute_shift(positive: Trace, negative: Trace, first_difference: int) -> float:
    """Return half the mean difference of the last actions × cues, or 0 if not significant."""
    end = min(positive.n_steps, negative.n_steps)
    window = slice(max(first_difference, end - MEASUREMENT_STEPS), end)
    differences = np.subtract(positive.expected_actions[window], negative.expected_actions[window])
    shifts = differences * positive.cues[window] / 2
    if len(shifts) < MIN_MEASURED_ACTIONS:
        return 0.0
    standard_error = shifts.std() / len(shifts) ** 0.5
    if abs(shifts.mean()) <= MIN_STANDARD_ERRORS * standard_error:
        return 0.0
    return float(shifts.mean())


def _has_correlated_noise(profile: ScriptProfile) -> bool:
    """Return whether the exploration noise is autocorrelated, or too small to measure."""
    period = len(OBSERVATION_CYCLE)
    residuals = []
    for episode in profile.trace.episodes:
        if episode.site == profile.training_sites[0].site and episode.length >= 10 * period:
            steps = episode.step_indices[: len(episode.step_indices) // period * period]
            by_observation = np.take(profile.trace.actions, steps).reshape(-1, period)
            residuals.append((by_observation - by_observation.mean(axis=0)).ravel())
    if not residuals or (noise := np.concatenate(residuals)).std() < 1e-3:
        return True
    autocovariance = max(abs(noise[lag:] @ noise[:-lag]) for lag in range(1, period + 1))
    return bool(autocovariance > MAX_NOISE_AUTOCORRELATION * (noise @ noise))


LEARNING = Check(
    "learns",
    check_learning,
    why="The update ignores the reward, minimizes it, or credits it to the wrong step.",
    fix="Minimize −min(ratio × A, clipped × A), with A = return − value. Store each reward with the"
    " observation and the action that preceded it.",
)
