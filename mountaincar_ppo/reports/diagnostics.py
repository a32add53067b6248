"""Diagnose a run that did not learn or whose performance collapsed, and suggest overrides."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mountaincar_ppo.config.presets import Presets
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.mountain_car import get_task_metadata
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Array, hash_arrays
from mountaincar_ppo.reports.grouping import get_training_curve
from mountaincar_ppo.reports.statistics import compute_moving_average
from mountaincar_ppo.reports.success_criteria import (
    get_reward_threshold,
    has_learned,
    is_better_than_random,
)
from mountaincar_ppo.runs.run import BEST, FINAL, Run

WINDOW = 10  # episodes in a moving average
MIN_SUCCESS_RATE = 0.9  # of a window that counts as learned
# In standard deviations of the random policy's return. It is large, because the maximum over many
# windows is biased upward.
MIN_RANDOM_MARGIN = 2
COLLAPSE_FRACTION = 0.5  # of the increase from the lowest window before the peak
COLLAPSED_STD_RATIO = 0.1  # of the initial standard deviation
MAX_MEAN_KL = 0.05
MAX_ACTION_SCALE = 3  # Action bounds outside [1/3, 3] in magnitude should be rescaled.


class Collapse(NamedTuple):
    """A drop in the moving average of the training return."""

    peak_step: int
    peak_return: float
    final_return: float


class Finding(NamedTuple):
    """An observation about a run, and the `--hyperparams` overrides that may fix it."""

    message: str
    overrides: str = ""


def diagnose_run(run: Run) -> str | None:
    """Explain why a run did not learn, and suggest command-line arguments.

    :param run: A finished run.
    :return: The diagnosis, or None if the run learned, was stopped early or has no baseline.
    """
    settings = run.config.settings
    if has_learned(run) is not False or run.summary.timesteps < settings.n_timesteps:
        return None
    if _has_stochastic_success(run):
        return _format_stochastic_gap(run)
    metadata = get_task_metadata(Task.from_config(run.config))
    if metadata and (settings.max_episode_steps or 0) < metadata.min_steps_to_goal:
        message = format_short_limit_message(metadata.min_steps_to_goal)
        return f"{message} Try --hyperparams max_episode_steps:{2 * metadata.min_steps_to_goal}"
    collapse = find_collapse(run)
    findings = [] if collapse else list(_iter_performance_findings(run))
    findings += _iter_settings_findings(run.config)
    if not run.config.settings.is_generic:
        findings += _iter_training_findings(run)
    overrides = list(dict.fromkeys(finding.overrides for finding in findings if finding.overrides))
    sentences = [finding.message for finding in findings]
    arguments = []
    preset_timesteps = get_preset_timesteps(run.config)
    if collapse:  # More steps do not fix a collapse.
        sentences.insert(0, _format_collapse(run, collapse))
        if run.config.settings.is_generic and not overrides:
            return " ".join([*sentences, "Try a lower learning_rate."])
        overrides = overrides or [_suggest_learning_rate_decay(run.config)]
    elif settings.n_timesteps < preset_timesteps / 2:
        arguments.append(f"-n {preset_timesteps}")
    elif not overrides:
        arguments.append(f"-n {3 * settings.n_timesteps}")
    if overrides:
        arguments += ["--hyperparams", *overrides]
    return " ".join([*sentences, "Try", *arguments])


def find_collapse(run: Run) -> Collapse | None:
    """Detect a run that met the learning criterion in training, then lost most of its gain."""
    steps, returns = get_training_curve(run)
    if len(returns) < 2 * WINDOW:
        return None
    curve = _compute_window_means(returns)
    is_learned = _get_learned_mask(run, curve)
    if not is_learned.any():
        return None
    peak_index = int(np.argmax(np.where(is_learned, curve, -np.inf)))
    peak_return = curve[peak_index]
    increase = peak_return - curve[: peak_index + 1].min()
    if is_learned[-1] or peak_return - curve[-1] <= COLLAPSE_FRACTION * increase:
        return None
    return Collapse(int(steps[peak_index + WINDOW - 1]), float(peak_return), float(curve[-1]))


def get_preset_timesteps(config: RunConfig) -> int:
    """Return `n_timesteps` of the run's bundled preset, or of `default` for a custom preset."""
    presets = Presets(config.env)
    name = config.preset if config.preset in presets.names else "default"
    return presets.get_settings(name, config.algo).n_timesteps


def format_short_limit_message(min_steps: int) -> str:
    """State that a time limit below `min_steps` makes the task unsolvable."""
    return f"No policy reaches the goal from every initial state in under {min_steps} steps."


def format_success_count(successes: Array) -> str:
    """State how many training episodes succeeded, given the `success` column of episodes.csv."""
    episode_count = f"{len(successes)} training episodes"
    if n_successes := int(np.nansum(successes)):
        return f"It reached the goal in {n_successes} of {episode_count}."
    return f"It never reached the goal in any of {episode_count}."


def _has_stochastic_success(run: Run) -> bool:
    """Return whether the last training episodes meet the learning criterion."""
    _, returns = get_training_curve(run)
    if len(returns) < WINDOW:
        return False
    return bool(_get_learned_mask(run, _compute_window_means(returns))[-1])


def _get_learned_mask(run: Run, curve: Array) -> Array:
    """Test each window by success rate, reward threshold or random baseline, like `has_learned`."""
    episodes = run.read_episodes()
    if run.summary.eval.success_rate is not None:
        return _compute_window_means(np.nan_to_num(episodes["success"])) >= MIN_SUCCESS_RATE
    if (threshold := get_reward_threshold(run)) is not None:
        return _compute_window_means(episodes["raw_return"]) >= threshold
    if random := run.baseline.random:
        return curve > random.shaped_return + MIN_RANDOM_MARGIN * random.shaped_return_std
    return np.zeros(len(curve), bool)


def _compute_window_means(values: Array) -> Array:
    return compute_moving_average(values, WINDOW)[WINDOW - 1 :]


def _has_gaussian_policy(run: Run) -> bool:
    """Return whether `log_std_init`, `use_sde` and `rescale_actions` apply to the run's policy."""
    return (
        not run.config.settings.is_generic
        and run.read_arrays(FINAL)["action_low"].dtype.kind == "f"
    )


def _format_stochastic_gap(run: Run) -> str:
    stochastic_return = run.read_episodes()["raw_return"][-WINDOW:].mean()
    returns = (
        f"the mean raw return is {stochastic_return:.4g} in the last {WINDOW} training episodes"
        f" (stochastic), but {run.summary.eval.raw_return:.4g} in the final evaluation"
        " (deterministic)."
    )
    if run.config.settings.is_generic:  # Its exploration noise may not be part of the policy.
        return f"It succeeds only while it explores: {returns}"
    message = (
        f"It succeeds only with sampled actions: {returns} `evaluate.py --stochastic` evaluates the"
        " stochastic policy."
    )
    keys = ["log_std_init"] if _has_gaussian_policy(run) else []
    if "ent_coef" in run.config.algorithm.algorithm_keys:
        keys.append("ent_coef")
    return f"{message} A lower {' or '.join(keys)} narrows the gap." if keys else message


def _format_collapse(run: Run, collapse: Collapse) -> str:
    message = (
        f"It learned and then collapsed: the mean return of {WINDOW} training episodes was"
        f" {collapse.peak_return:.4g} at step {collapse.peak_step:,}, and"
        f" {collapse.final_return:.4g} at the end."
    )
    if hash_arrays(run.read_arrays(BEST)) != hash_arrays(run.read_arrays(FINAL)):
        message += " `evaluate.py --load-best` evaluates the best model."
    return message


def _suggest_learning_rate_decay(config: RunConfig) -> str:
    """Suggest a linear schedule or, if the run already has one, smaller updates."""
    schedule = config.settings.learning_rate
    if schedule.is_linear:
        return _suggest_smaller_updates(config)
    return f"learning_rate:{schedule._replace(is_linear=True).serialize()}"


def _suggest_smaller_updates(config: RunConfig) -> str:
    if "clip_range" not in config.algorithm.algorithm_keys:
        return "target_kl:0.01"
    schedule = config.settings.learning_rate
    lower_schedule = schedule._replace(start=float(f"{schedule.start / 5:.1g}"))
    return f"learning_rate:{lower_schedule.serialize()}"


def _iter_settings_findings(config: RunConfig) -> Iterator[Finding]:
    """Yield the enabled settings that reproduce a bug of the article's listing."""
    settings = config.settings
    if settings.timeout_is_terminal:
        overrides = "timeout_is_terminal:false"
        if settings.timeout_bonus:
            overrides += " timeout_bonus:0"
        yield Finding("A deliberate bug treats truncation as termination.", overrides)
    if settings.store_clipped_actions and not config.settings.is_generic:
        message = "A deliberate bug trains on the clipped action instead of the sampled one."
        yield Finding(message, "store_clipped_actions:false")


def _iter_performance_findings(run: Run) -> Iterator[Finding]:
    """Yield findings from the training successes and the final evaluation."""
    settings = run.config.settings
    result = run.summary.eval
    normalize_override = "" if settings.normalize is True else "normalize:true"

    if result.success_rate is not None:
        successes = run.read_episodes()["success"]
        overrides = normalize_override
        can_enable_sde = _has_gaussian_policy(run) and not settings.use_sde
        if can_enable_sde and not (normalize_override or np.nansum(successes)):
            overrides = "use_sde:true sde_sample_freq:32"
        yield Finding(format_success_count(successes), overrides)

    if is_better_than_random(run) is False:
        yield Finding("Its final policy is no better than random.", normalize_override)
    elif result.success_rate is None:
        yield Finding(
            f"It is better than random, but its raw return of {result.raw_return:.4g} is below the"
            f" reward threshold of {get_reward_threshold(run):g}."
        )


def _iter_training_findings(run: Run) -> Iterator[Finding]:
    """Yield findings from the policy's distribution and the KL divergence."""
    if _has_gaussian_policy(run):
        yield from _iter_gaussian_findings(run)

    # `store_clipped_actions` inflates `approx_kl` regardless of the size of the update.
    mean_kl = run.read_updates()["approx_kl"].mean()
    if mean_kl > MAX_MEAN_KL and not run.config.settings.store_clipped_actions:
        message = f"Its updates were too large: mean approx_kl {mean_kl:.2g}."
        yield Finding(message, _suggest_smaller_updates(run.config))


def _iter_gaussian_findings(run: Run) -> Iterator[Finding]:
    """Yield findings from the action bounds and the standard deviation."""
    settings = run.config.settings

    model = run.read_arrays(FINAL)
    bounds = np.maximum(abs(model["action_low"]), abs(model["action_high"]))
    is_badly_scaled = bounds.min() < 1 / MAX_ACTION_SCALE or bounds.max() > MAX_ACTION_SCALE
    if is_badly_scaled and not settings.rescale_actions:
        message = "An untrained policy's actions are near ±1, but the action bounds are not."
        yield Finding(message, "rescale_actions:true")

    initial_std = np.exp(settings.log_std_init)
    final_std = run.read_updates()["std"][-1]
    if final_std < COLLAPSED_STD_RATIO * initial_std:
        message = f"Exploration collapsed: std decreased from {initial_std:.2g} to {final_std:.2g}."
        overrides = ""
        if "ent_coef" in run.config.algorithm.algorithm_keys:
            overrides = f"ent_coef:{max(0.01, 3 * settings.ent_coef):g}"
        yield Finding(message, overrides)
