"""The checks of the actions, the probability ratio and the entropy term in a policy update."""

from mountaincar_ppo.script_checker.profiling import (
    N_RECORDED_UPDATES,
    ScriptProfile,
    record_updates,
)
from mountaincar_ppo.script_checker.results import NEEDS_TORCH, Check, CheckResult, skip_check
from mountaincar_ppo.script_checker.trace import UpdateRecord

BOUND_TOLERANCE, MIN_TESTED_MAGNITUDE = 1e-5, 0.75
RATIO_TOLERANCE, MIN_OUTLIER_FRACTION = 1e-3, 0.01
MIN_CLIPPED_FRACTION = 0.02
MAX_COEFFICIENT_SPREAD = 1.25  # between updates; a term that only resembles entropy varies more
RATIO_NOT_FOUND = CheckResult("unknown", "No ratio was found: no clamp to 1 ± ε or log(1 ± ε).")


def check_action_bounds(profile: ScriptProfile) -> CheckResult:
    """Check that the environment receives actions within its bounds."""
    if profile.env.is_discrete:
        return skip_check("the actions are discrete")
    magnitudes = profile.trace.action_magnitudes
    if n_outside := sum(magnitude > 1 + BOUND_TOLERANCE for magnitude in magnitudes):
        if profile.env.clips_actions:
            return CheckResult("pass", f"{profile.env.id} clips actions itself, without a penalty.")
        return CheckResult(
            "fail",
            f"{n_outside:,} of {len(magnitudes):,} actions are out of bounds, the largest by a"
            f" factor of {max(magnitudes):.3g}.",
        )
    if max(magnitudes) < MIN_TESTED_MAGNITUDE:
        return CheckResult("unknown", f"None of {len(magnitudes):,} actions was near a bound.")
    return CheckResult("pass", f"All {len(magnitudes):,} actions are within bounds.")


def check_first_ratio(profile: ScriptProfile) -> CheckResult:
    """Check that the probability ratio is 1 before the first optimizer step of each update."""
    trace = record_updates(profile)
    if not trace:
        return NEEDS_TORCH
    result = _check_ratios(trace.updates[:N_RECORDED_UPDATES])
    if not trace.broadcast_message:
        return result
    evidence = f"{trace.broadcast_message} The other checks ran with corrected shapes."
    if result.status == "fail":
        evidence += f" {result.evidence}"
    return CheckResult("fail", evidence)


def _check_ratios(updates: list[UpdateRecord]) -> CheckResult:
    """Fail only on two deviating updates, since a normalizer can perturb the first."""
    if not updates:
        return RATIO_NOT_FOUND
    worst = max(updates, key=lambda update: update.max_ratio_error)
    prefix = f"At {worst.ratio_location}, the ratio"
    if worst.max_ratio_error <= RATIO_TOLERANCE:
        scope = f"each of {len(updates)} updates" if updates[1:] else "the only update"
        return CheckResult("pass", f"{prefix} is 1 at the start of {scope}.")

    deviates = [update.outlier_fraction >= MIN_OUTLIER_FRACTION for update in updates]
    evidence = f"{prefix} initially differs from 1 by up to {worst.max_ratio_error:.3g}"
    if worst.confounder:
        return CheckResult("unknown", f"{evidence}, which {worst.confounder} may explain.")
    if sum(deviates) < 2:
        return CheckResult(
            "unknown", f"{evidence}, but only slightly or once, as with a normalizer."
        )
    scope = "every update" if all(deviates) else f"{sum(deviates)} of {len(updates)} updates"
    return CheckResult(
        "fail", f"{evidence}, in {scope}. {worst.outlier_fraction:.0%} of the samples are outliers."
    )


def check_clipped_sample(profile: ScriptProfile) -> CheckResult:
    """Check that log-probabilities are computed from unclipped actions."""
    if profile.env.is_discrete:
        return skip_check("the actions are discrete")
    trace = record_updates(profile)
    magnitudes = (trace or profile.trace).action_magnitudes
    n_clipped = sum(abs(magnitude - 1) < BOUND_TOLERANCE for magnitude in magnitudes)
    if n_clipped < MIN_CLIPPED_FRACTION * len(magnitudes):
        return skip_check(f"under {MIN_CLIPPED_FRACTION:.0%} of the actions are clipped")
    if not trace:
        return NEEDS_TORCH
    if not trace.updates:
        return RATIO_NOT_FOUND

    if all(update.fraction_at_bounds is None for update in trace.updates):
        return CheckResult(
            "unknown", "The actions were not observed in a Gaussian log-probability."
        )
    clipped_updates = [
        update
        for update in trace.updates
        if (update.fraction_at_bounds or 0) >= MIN_CLIPPED_FRACTION
    ]
    if not clipped_updates:
        return CheckResult("pass", "The update uses the unclipped actions.")
    for update in clipped_updates:
        if update.max_ratio_error <= RATIO_TOLERANCE:
            return CheckResult(
                "fail",
                f"For the ratio at {update.ratio_location}, {update.fraction_at_bounds:.0%} of the"
                " actions lie exactly on a bound, and both log-probabilities were computed there.",
            )
    if check_first_ratio(profile).status == "fail":
        return skip_check("clipped actions are stored, which `first_ratio` reports; fix that first")
    return CheckResult(
        "unknown", "The update uses clipped actions, and its ratio is not exactly 1."
    )


def check_entropy(profile: ScriptProfile) -> CheckResult:
    """Check that the loss decreases as the entropy increases."""
    trace = record_updates(profile)
    if not trace:
        return NEEDS_TORCH
    updates = [update for update in trace.updates if update.loss_location]
    if not updates:
        return RATIO_NOT_FOUND
    estimates = [update.entropy_coefficient for update in updates]
    coefficients = [estimate for estimate in estimates if estimate is not None]
    if len(coefficients) == len(updates) and not any(coefficients):
        return skip_check("the loss has no entropy term")
    if trace.optimizer_maximizes:
        return CheckResult(
            "unknown", "An optimizer has maximize=True, so either sign may be right."
        )
    magnitudes = [abs(coefficient) for coefficient in coefficients]
    prefix = f"The loss at {updates[0].loss_location} has"
    is_measured = len(coefficients) == len(updates) > 1
    if is_measured and max(magnitudes) <= MAX_COEFFICIENT_SPREAD * min(magnitudes):
        evidence = f"{prefix} the term {coefficients[0]:+.2g} × entropy."
        if max(coefficients) < 0:
            return CheckResult("pass", evidence)
        if min(coefficients) > 0 and trace.n_updates:
            return CheckResult("fail", evidence)
    return CheckResult(
        "unknown", f"{prefix} a term that is not a constant multiple of the entropy."
    )


ACTION_BOUNDS = Check(
    "action_bounds",
    check_action_bounds,
    why="Mountain Car clips the force, but computes the control cost from the unclipped action.",
    fix="Step with `np.clip(action, low, high)`, and store the unclipped action for the update.",
)
FIRST_RATIO = Check(
    "first_ratio",
    check_first_ratio,
    why="Before the first optimizer step, the policy is the one that collected the rollout, so"
    " every ratio is 1. Otherwise the wrong samples are clipped, and the gradient is biased.",
    fix="Store the sampled action, and clip only the one passed to `step`. Update an old policy"
    " after every update. Give log-probabilities, advantages, values and returns one shape, (B,).",
)
CLIPPED_SAMPLE = Check(
    "clipped_sample",
    check_clipped_sample,
    why="A clipped action is not a sample of the Gaussian. The ratio is still 1, but the gradient"
    " is biased: every sample beyond a bound is treated as lying on it.",
    fix="Compute the log-probability of the sampled action. Clip only the one passed to `step`.",
)
ENTROPY = Check(
    "entropy",
    check_entropy,
    why="The loss is minimized, so adding the entropy reduces it, and exploration ends early.",
    fix="Subtract the term: `loss = policy_loss - coefficient * entropy`.",
)
