"""Find a script's compatibility options, determinism, first update and training call sites."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from mountaincar_ppo.script_checker.probe_envs import ProbeRunConfig, TrainingSite, TruncationProbe
from mountaincar_ppo.script_checker.runner import ScriptError, ScriptRunner
from mountaincar_ppo.script_checker.trace import MIXED_APIS, OLD_API, CallSite, RequestedEnv, Trace

STEP_BUDGETS = (2_400, 9_600, 38_400)  # tried in order, until an update and an episode complete
MAX_TIME_LIMIT = 9_000  # A longer episode is assumed to have no time limit.
FALLBACK_EPISODE_LENGTH = 100  # for a script without a time limit
# A critic may train alone at first, so several updates without a policy change prove nothing.
MIN_INEFFECTIVE_UPDATES, MAX_INEFFECTIVE_UPDATES = 12, 100
MAX_CALL_SITES = 8
N_RECORDED_UPDATES = 3
EVALUATION_STEP_ALLOWANCE = 400  # for evaluations between the recorded updates
GPU_ERROR_KEYWORDS = ("cuda", "mps", "nvidia", "gpu")
API_ERROR_KEYWORDS = ("values to unpack", "tuple", "dict", "sequence")

type TruncationConfig = ProbeRunConfig[TruncationProbe]


class ScriptProfile(NamedTuple):
    """How a script behaves with `config`, the baseline for all checks."""

    runner: ScriptRunner
    config: TruncationConfig
    trace: Trace
    training_sites: tuple[TrainingSite, ...]
    first_update_step: int  # the step at which rewards first changed an action
    inconclusive_reason: str  # set if paired runs cannot be compared
    updates_have_no_effect: bool  # rewards change the losses, but no action

    @property
    def env(self) -> RequestedEnv:
        return self.trace.envs[self.training_sites[0].site.make_stack]

    @property
    def time_limits(self) -> tuple[tuple[CallSite, int], ...]:
        return tuple((site, limit) for site, limit, _ in self.training_sites if limit)


def profile_script(runner: ScriptRunner, seed: int) -> ScriptProfile:
    """Run the script on `TruncationProbe` until rewards change its actions.

    :param runner: The script's runner, whose `options` are updated.
    :param seed: The seed of all runs.
    :return: The script's profile.
    :raises ScriptError: If the script fails, or steps no supported environment.
    """
    config = ProbeRunConfig(TruncationProbe(), seed, STEP_BUDGETS[0])
    detect_compatibility_options(runner, *config.with_both_signs())
    profile = _create_profile(runner, config)
    trace = record_updates(profile)
    if trace and trace.broadcast_message:
        runner.update_options(fix_broadcasts=True)
        profile = _create_profile(runner, config)
    return profile


def detect_compatibility_options(runner: ScriptRunner, *configs: ProbeRunConfig) -> None:
    """Set `runner.options` to the first Gym API and device with which `configs` run.

    :raises ScriptError: The most informative error, if the script fails with every API.
    """
    errors = [_try_configs(runner, configs)]
    for api in (OLD_API, *MIXED_APIS):
        last_error = errors[-1]
        if not last_error or not last_error.trace.exception or not last_error.trace.env_ids:
            break
        runner.update_options(api=api)
        errors.append(_try_configs(runner, configs))
    if not errors[-1]:
        return
    # The wrong API crashes a script immediately, so the script's bug is the latest error.
    failures = [error for error in errors if error]
    raise max(failures, key=lambda error: (error.trace.n_steps, not _is_api_error(error)))


def record_updates(profile: ScriptProfile) -> Trace | None:
    """Return a trace with the first few `updates`, or None if the script does not use torch."""
    if not profile.trace.losses:
        return None
    first_update_step = min(profile.trace.losses)
    if not profile.inconclusive_reason:
        first_update_step = max(first_update_step, profile.first_update_step)
    config = replace(
        profile.config,
        max_steps=N_RECORDED_UPDATES * first_update_step + EVALUATION_STEP_ALLOWANCE,
        max_updates=2 * N_RECORDED_UPDATES,
        record_updates=True,
    )
    try:
        return profile.runner.get_traces(config)[0]
    except ScriptError as error:  # The updates before a crash are still valid.
        return error.trace


def format_no_learning_reason(trace: Trace) -> str:
    period = "before the script exited, after" if trace.exited_normally else "in"
    return f"No reward changed any action {period} {trace.n_steps:,} steps."


def has_unobserved_probabilities(trace: Trace) -> bool:
    """Return whether a small change to a discrete policy could be missing from `trace`."""
    n_stochastic_steps = sum(episode.length for episode in trace.episodes if episode.is_stochastic)
    return trace.n_steps - trace.n_steps_without_probabilities < max(1, n_stochastic_steps / 2)


def _try_configs(runner: ScriptRunner, configs: tuple[ProbeRunConfig, ...]) -> ScriptError | None:
    try:
        runner.get_traces(*configs)
    except ScriptError as error:
        needs_gpu = any(word in error.trace.exception.lower() for word in GPU_ERROR_KEYWORDS)
        if runner.options.force_cpu or not needs_gpu:
            return error
        runner.update_options(force_cpu=True)
        return _try_configs(runner, configs)
    return None


def _is_api_error(error: ScriptError) -> bool:
    return any(keyword in error.trace.exception for keyword in API_ERROR_KEYWORDS)


def _create_profile(runner: ScriptRunner, config: TruncationConfig) -> ScriptProfile:
    reason = _ensure_determinism(runner, config)
    config = _find_config_with_update(runner, config)
    trace, negated_trace = runner.get_traces(*config.with_both_signs())
    first_difference = None if reason else trace.find_first_difference(negated_trace)
    sites = _rank_call_sites(trace, config.max_steps)
    has_no_effect = False
    if first_difference is None:
        sites = sites[:1]
        if not reason:
            reason = format_no_learning_reason(trace)
            min_updates = 2 if trace.exited_normally else MIN_INEFFECTIVE_UPDATES
            is_sure = len(trace.losses) >= min_updates and not has_unobserved_probabilities(trace)
            has_no_effect = is_sure and trace.losses != negated_trace.losses
    elif len(sites) > 1:  # A site is used for training if negating its rewards changes an action.
        configs = [config.with_probe(sign=-1, sign_site=site) for site in sites]
        traces = dict(zip(sites, runner.get_traces(*configs), strict=True))
        sites = [site for site in sites if not trace.has_same_actions(traces[site])] or sites
    stochastic_sites = {episode.site for episode in trace.episodes if episode.is_stochastic}
    training_sites = tuple(
        TrainingSite(site, _find_time_limit(trace, site), site in stochastic_sites)
        for site in sites
    )
    update_step = first_difference or config.max_steps
    return ScriptProfile(runner, config, trace, training_sites, update_step, reason, has_no_effect)


def _ensure_determinism(runner: ScriptRunner, config: ProbeRunConfig) -> str:
    """Replace the script's seeds if two runs differ. Return a reason if they still differ."""
    (trace,) = runner.get_traces(config)
    _require_steps(trace, runner.options.env_id)
    (repeated_trace,) = runner.run_uncached(config)
    step = trace.find_first_difference(repeated_trace)
    if step is None:
        return ""
    if not runner.options.replace_seeds:
        runner.update_options(replace_seeds=True)
        return _ensure_determinism(runner, config)
    return (
        f"Two runs with the same seeds diverge at step {step + 1:,}, so no difference can be"
        " attributed to a probe. The script uses an unseeded generator, or the clock."
    )


def _find_config_with_update(runner: ScriptRunner, config: TruncationConfig) -> TruncationConfig:
    """Extend `config` until the script updates its policy and shows its time limits."""
    probe = config.probe
    for max_steps in STEP_BUDGETS:
        config = replace(config, max_steps=max_steps)
        trace, negated_trace = runner.get_traces(*config.with_both_signs())
        first_difference = trace.find_first_difference(negated_trace)
        has_updated = first_difference is not None or len(trace.losses) >= MAX_INEFFECTIVE_UPDATES
        has_no_limit = trace.max_episode_length > MAX_TIME_LIMIT
        if has_no_limit and not (has_updated or probe.termination_step):
            # The script may update only at the end of an episode.
            config = config.with_probe(termination_step=FALLBACK_EPISODE_LENGTH)
            return _find_config_with_update(runner, config)
        sites = _rank_call_sites(trace, first_difference or max_steps)
        has_limits = all(_find_time_limit(trace, site) for site in sites)
        are_limits_known = has_limits or has_no_limit or probe.termination_step
        if trace.exited_normally or (has_updated and are_limits_known):
            break
    return config


def _require_steps(trace: Trace, env_id: str | None) -> None:
    if not trace.env_ids:
        raise ScriptError(
            "never creates an environment with `gym.make` in its main process. If it needs"
            " arguments to start training, pass them after `--`"
        )
    if not trace.envs:
        raise ScriptError(f"never creates --env {env_id}. It creates {', '.join(trace.env_ids)}")
    if not trace.actions:
        raise ScriptError("creates an environment, but never steps it in its main process")


def _rank_call_sites(trace: Trace, before_step: int) -> list[CallSite]:
    """Return the call sites by descending step count, those of stochastic episodes first."""
    weights = Counter[CallSite]()
    for episode in reversed(trace.episodes):  # On a tie, prefer the later site to an initial demo.
        if episode.first_step < before_step:
            step_weight = trace.n_steps if episode.is_stochastic else 1
            weights[episode.site] += step_weight * episode.length
    return [site for site, _ in weights.most_common(MAX_CALL_SITES)]


def _find_time_limit(trace: Trace, site: CallSite) -> int | None:
    """Return the maximum length of a truncated episode, as a rollout's end may cut some shorter."""
    episodes = [episode for episode in trace.episodes if episode.site == site and episode.is_done]
    return max((episode.length for episode in episodes if not episode.was_terminated), default=None)
