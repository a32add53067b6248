"""The `timeout` check. All of its comparisons between runs are exact."""

from bisect import bisect
from dataclasses import replace
from typing import Any

from mountaincar_ppo.envs.mountain_car import ARTICLE_TASK
from mountaincar_ppo.script_checker import profiling
from mountaincar_ppo.script_checker.probe_envs import TruncationProbe
from mountaincar_ppo.script_checker.profiling import MAX_TIME_LIMIT, ScriptProfile
from mountaincar_ppo.script_checker.results import Check, CheckResult, skip_check
from mountaincar_ppo.script_checker.trace import ScriptEpisode, Trace


def check_truncation(profile: ScriptProfile) -> CheckResult:
    """Check that the script bootstraps from the final observation of a truncated episode."""
    if result := _check_preconditions(profile):
        return result
    probe = TruncationProbe(time_limits=profile.time_limits)

    def run_variants(max_steps: int, *variants: dict[str, Any]) -> list[Trace]:
        config = replace(profile.config, probe=probe, max_steps=max_steps)
        return profile.runner.get_traces(*(config.with_probe(**variant) for variant in variants))

    # Positive control: the reward of a truncated step must change an action.
    budgets = profiling.STEP_BUDGETS
    for max_steps in budgets[budgets.index(profile.config.max_steps) :]:
        baseline, rewarded = run_variants(max_steps, {}, {"final_bonus": -1.0})
        if baseline.has_same_actions(rewarded) and baseline.n_updates > 1:
            # The script may discard the last step of each rollout.
            probe = replace(probe, shorten_first_episode=True)
            baseline, rewarded = run_variants(max_steps, {}, {"final_bonus": -1.0})
        if (update_step := baseline.find_first_difference(rewarded)) or baseline.exited_normally:
            break
    if not update_step:
        evidence = f"No update used a truncated step in {baseline.n_steps:,} steps."
        return CheckResult("unknown", evidence)

    prefix = f"At the time limit of {profile.time_limits[0][1]:,} steps"
    extended_steps = max(max_steps, 3 * update_step)  # A constant initial critic needs updates.
    for budget in (max_steps, extended_steps):
        (baseline,) = run_variants(budget, {})
        # A script may bootstrap only at the end of a rollout, so test the other truncations.
        selection = {"final_steps": _find_mid_rollout_truncations(baseline, profile)}
        variants = [selection | change for change in ({}, {"use_sentinel": True})]
        baseline, sentinel = run_variants(budget, *variants)
        if not baseline.has_same_actions(sentinel):
            break
    else:
        (rewarded,) = run_variants(budget, selection | {"final_bonus": -1.0})
        if not baseline.has_same_actions(rewarded):
            scope = " within a rollout" if selection["final_steps"] else ""
            return CheckResult(
                "fail",
                f"{prefix}, the final observation is ignored{scope}: changing it leaves all"
                f" {baseline.n_steps:,} actions unchanged. Changing that step's reward"
                " changes them.",
            )
        return CheckResult("unknown", "No update used a step truncated within a rollout.")

    # Negative control: the final observation of a terminated episode must have no effect.
    termination = {"early_end": "terminated"}
    terminated, sentinel = run_variants(budget, termination, termination | {"use_sentinel": True})
    evidence = f"{prefix}, the script uses the final observation"
    if not any(episode.was_terminated for episode in terminated.episodes):
        if profile.trace.normalizes_observations:  # The negative control is unavailable.
            return CheckResult("unknown", f"{evidence}, possibly only in a normalizer.")
        return CheckResult("pass", f"{evidence}.")
    if terminated.has_same_actions(sentinel):
        return CheckResult("pass", f"{evidence}. At a termination it does not.")

    # Other code reads that observation, so change only the flag. A script may apply the article's
    # step penalty on truncation but not on termination, which `penalized` compensates for.
    penalized = termination | {"final_bonus": -ARTICLE_TASK.step_penalty}
    truncated, *others = run_variants(
        extended_steps, {"early_end": "truncated"}, termination, penalized
    )
    if any(map(truncated.has_same_actions, others)):
        return CheckResult(
            "fail",
            "The updates are identical whether episodes are truncated or terminated: all"
            f" {truncated.n_steps:,} actions are equal.",
        )
    return CheckResult(
        "unknown",
        "The script distinguishes truncation from termination. But it uses the final observation"
        " after both, possibly in a normalizer, so bootstrapping cannot be confirmed.",
    )


def _find_mid_rollout_truncations(trace: Trace, profile: ScriptProfile) -> tuple[int, ...]:
    """Return the truncated steps within rollouts, or none if no truncation ends a rollout."""
    update_steps = sorted(trace.losses)
    steps = []
    has_final_truncation = False
    last_episodes: dict[int, ScriptEpisode] = {}  # by `env_key`
    for episode in trace.episodes:
        previous = last_episodes.get(episode.env_key)
        last_episodes[episode.env_key] = episode
        if previous and (previous.site, previous.length) in profile.time_limits:
            update_index = bisect(update_steps, previous.step_indices[-1])
            if update_index != bisect(update_steps, episode.first_step):
                has_final_truncation = True
            elif update_index < len(update_steps):
                steps.append(previous.step_indices[-1])
    return tuple(steps) if has_final_truncation else ()


def _check_preconditions(profile: ScriptProfile) -> CheckResult | None:
    """Return a result if the check cannot run on this script."""
    trace = profile.trace
    if profile.inconclusive_reason:
        return CheckResult("unknown", profile.inconclusive_reason)
    if not profile.time_limits:
        if trace.max_episode_length > MAX_TIME_LIMIT or profile.config.probe.termination_step:
            return skip_check(f"an episode ran for over {MAX_TIME_LIMIT:,} steps")
        return CheckResult("unknown", f"No episode was truncated in {trace.n_steps:,} steps.")
    if trace.has_time_feature:
        return CheckResult(
            "unknown", "Observations include the time, so the limit may be terminal."
        )
    if profiling.has_unobserved_probabilities(trace):
        return CheckResult("unknown", "The script's action probabilities were not observed.")
    return None


TRUNCATION = Check(
    "timeout",
    check_truncation,
    why="A truncated episode could have continued, and the policy does not observe the time. A"
    " target of 0 there biases the critic's values of non-terminal states.",
    fix="Keep `terminated` apart from `truncated`. On truncation the target is r + γ V(final"
    " observation), computed before the reset.",
)
