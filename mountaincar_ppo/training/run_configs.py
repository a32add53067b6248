"""Creation of a validated `RunConfig` for each run, from base configurations and overrides."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import Any

from mountaincar_ppo.config.presets import is_general_purpose
from mountaincar_ppo.config.rl_zoo import expand_policy_kwargs
from mountaincar_ppo.config.run_config import MAX_RUNS, RunConfig
from mountaincar_ppo.config.settings import Settings, validate_model
from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.envs.env_checker import EnvChecker, EnvProperties
from mountaincar_ppo.envs.spaces import HUGE_BOUND, Spaces
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError

MAX_RUN_BYTES = 8 * 2**30
MAX_SNAPSHOTS = 10_000
EVALUATIONS_PER_RUN = 10
MAX_EVALUATION_FRACTION = 0.2  # of the training steps, unless `eval_freq` is given
# Settings that determine the meaning of a trained agent's weights, or only their initialization.
AGENT_FIXED_KEYS = (
    "net_arch",
    "activation_fn",
    "tanh_mean",
    "rescale_actions",
    "use_sde",
    "normalize",
    "lstm_hidden_size",
    "init",
    "log_std_init",
    "policy_kwargs",
)
CONTINUOUS_ACTION_KEYS = (
    "use_sde",
    "tanh_mean",
    "rescale_actions",
    "bounds_loss_coef",
    "store_clipped_actions",
    "log_std_init",
)


def plan_runs(
    base_configs: Sequence[RunConfig],
    variants: Sequence[Mapping[str, Any]],
    seeds: Sequence[int],
    env_checker: EnvChecker,
    eval_freq: int | str | None = None,
    save_freq: int | str | None = None,
) -> list[RunConfig]:
    """Return one config for each combination of base configuration, variant and seed.

    :param base_configs: The base configurations.
    :param variants: The overrides of each variant.
    :param seeds: The seeds. Duplicates are ignored.
    :param env_checker: Provides the properties of each environment.
    :param eval_freq: The number of steps between evaluations. 0 or -1 evaluates only at the end.
    :param save_freq: The number of steps between model snapshots.
    :return: The configs, ordered by preset and then by seed.
    :raises InputError: If a config is invalid, or there are too many.
    """
    check_run_count(len(base_configs) * len(variants) * len(seeds))
    variant_configs = _create_variant_configs(base_configs, variants, env_checker)
    presets = dict.fromkeys(base_config.preset for base_config in base_configs)
    configs = []
    # Order by seed first, so that an interrupted sweep covers every variant.
    for preset, seed, config in product(presets, dict.fromkeys(seeds), variant_configs):
        if config.preset == preset:
            fields = dict(config) | {"seed": seed, "save_freq": save_freq}
            configs.append(
                validate_model(RunConfig, fields | _get_evaluation_fields(eval_freq, config))
            )
    for config in configs:
        _check_snapshot_count(config)
    return configs


def _create_variant_configs(
    base_configs: Sequence[RunConfig],
    variants: Sequence[Mapping[str, Any]],
    env_checker: EnvChecker,
) -> list[RunConfig]:
    any_supports_callbacks = any(
        "callback" in base_config.algorithm.algorithm_keys for base_config in base_configs
    )
    variant_configs: dict[object, RunConfig] = {}
    for variant, base_config in product(variants, base_configs):
        overrides = dict(variant)
        # If an SB3 run takes the callback, the in-house run trains without it.
        skips_callback = (
            any_supports_callbacks and base_config.algorithm.is_inhouse and "callback" in overrides
        )
        if skips_callback:
            del overrides["callback"]
        config = apply_overrides(base_config, overrides, env_checker)
        if (config.preset, config.config_key) not in variant_configs:
            variant_configs[config.preset, config.config_key] = config
        elif not skips_callback:
            raise InputError(f"the sweep repeats the variant {config.variant}")
    return list(variant_configs.values())


def apply_overrides(
    base_config: RunConfig, overrides: Mapping[str, Any], env_checker: EnvChecker
) -> RunConfig:
    """Apply `overrides` to `base_config`, and resolve the environment-dependent settings."""
    overrides = expand_policy_kwargs(overrides, base_config.algo)
    config = base_config.with_settings(overrides)
    if config.settings.tanh_mean and overrides.get("rescale_actions") is False:
        raise InputError(
            "rescale_actions:false conflicts with tanh_mean:true, which bounds the mean to ±1;"
            " add tanh_mean:false"
        )
    if config.settings.bounds_loss_coef and overrides.get("rescale_actions") is False:
        raise InputError(
            "rescale_actions:false conflicts with"
            f" bounds_loss_coef:{config.settings.bounds_loss_coef}, which penalizes a mean"
            " beyond ±1"
        )
    properties = env_checker.check(Task.from_config(config))
    # Only the general-purpose settings rescale actions by default.
    rescales_by_default = is_general_purpose(base_config.settings)
    is_implicit = rescales_by_default and "rescale_actions" not in overrides
    settings = _resolve_settings(config.settings, config, properties, is_implicit)
    base_values = _resolve_settings(
        base_config.settings, config, properties, rescales_by_default
    ).to_dict(base_config.algo)
    values = settings.to_dict(base_config.algo)
    overridden = {
        key: base_values.get(key) for key in overrides if base_values.get(key) != values[key]
    }

    for key in overridden:
        if base_config.trained_agent and key in AGENT_FIXED_KEYS:
            raise InputError(
                f"{key} cannot change for a trained agent, whose weights require {overridden[key]}"
            )
    has_time_limit = base_config.settings.max_episode_steps or properties.max_episode_steps
    if "max_episode_steps" in overridden and not has_time_limit:
        # The preset has no time limit, so its task uses the given one.
        overridden["max_episode_steps"] = values["max_episode_steps"]
    config = validate_model(
        RunConfig,
        dict(base_config) | {"settings": settings, "overridden_preset_values": overridden},
    )
    check_feasible(config, properties.spaces)
    return config


def check_run_count(n_runs: int) -> None:
    """Raise `InputError` unless `n_runs` is from 1 to `MAX_RUNS`."""
    if not 0 < n_runs <= MAX_RUNS:
        raise InputError(f"{n_runs:,} runs requested; one command takes from 1 to {MAX_RUNS:,}")


def check_feasible(config: RunConfig, spaces: Spaces) -> None:
    """Raise `InputError` if the run would produce NaN, or exceed `MAX_RUN_BYTES`."""
    settings = config.settings
    if not spaces.is_continuous:
        _check_discrete_actions(config, spaces)
    if settings.is_generic:  # SB3 checks its arguments, and its memory use is not estimated.
        return
    if config.algorithm.recurrent and settings.rollout_size % settings.batch_size == 1:
        raise InputError(
            f"n_steps * n_envs ({settings.rollout_size}) modulo batch_size ({settings.batch_size})"
            f" is 1; {config.algo} returns NaN on a minibatch of size 1"
        )
    n_bytes = _estimate_memory_bytes(config, spaces)
    if n_bytes > MAX_RUN_BYTES:
        raise InputError(
            f"this run would need about {n_bytes / 2**30:,.0f} GiB, over the limit of"
            f" {MAX_RUN_BYTES // 2**30}; lower n_steps, n_envs, n_epochs or net_arch"
        )


def _check_discrete_actions(config: RunConfig, spaces: Spaces) -> None:
    if config.algorithm.is_inhouse and not spaces.is_discrete:
        raise InputError(
            f"{config.algo} does not implement the MultiDiscrete or MultiBinary actions of"
            f" {config.env}; use --algo ppo"
        )
    values = config.settings.to_dict(config.algo)
    for key in CONTINUOUS_ACTION_KEYS:
        if values.get(key):
            raise InputError(
                f"{key}:{format_value(values[key])} needs continuous actions, but those of"
                f" {config.env} are discrete"
            )


def _estimate_memory_bytes(config: RunConfig, spaces: Spaces) -> float:
    settings = config.settings
    lstm_size = settings.lstm_hidden_size if config.algorithm.recurrent else 0
    n_inputs = lstm_size or spaces.n_observations
    actor = [n_inputs, *settings.actor_layers, spaces.n_outputs]
    critic = [n_inputs, *settings.critic_layers, 1]
    n_weights = n_units = 0
    for sizes in (actor, critic):
        n_weights += sum(n_in * n_out for n_in, n_out in pairwise(sizes))
        n_weights += 4 * lstm_size * (lstm_size + spaces.n_observations)
        n_units += sum(sizes) + lstm_size
    n_noise_values: float = spaces.n_outputs
    if settings.use_sde:
        n_noise_values *= settings.actor_layers[-1] / settings.noise_period
    # Per weight: a gradient, two Adam moments and copies for saving. Per rollout step: a value and
    # a gradient for each unit, a permutation index for each epoch, and scalars such as the reward.
    floats_per_step = 2 * n_units + 2 * n_noise_values + 2 * settings.n_epochs + 16
    return 4 * (8 * n_weights + settings.rollout_size * floats_per_step)


def _resolve_settings(
    settings: Settings, config: RunConfig, properties: EnvProperties, rescales_implicitly: bool
) -> Settings:
    """Resolve the settings that depend on `config`'s environment."""
    overrides: dict[str, Any] = {
        "max_episode_steps": settings.max_episode_steps or properties.max_episode_steps,
        "target_kl": settings.target_kl or config.algorithm.sb3_defaults.get("target_kl"),
    }
    spaces = properties.spaces
    if not spaces.is_continuous:
        overrides["rescale_actions"] = settings.rescale_actions and not rescales_implicitly
    elif not config.trained_agent:
        rescale = settings.rescale_actions and not (rescales_implicitly and spaces.has_huge_bounds)
        needs_unit_range = settings.tanh_mean or settings.bounds_loss_coef > 0
        if needs_unit_range and spaces.has_huge_bounds and not rescale:
            raise InputError(
                f"tanh_mean and bounds_loss_coef rescale actions, but {config.env} has an action"
                f" bound beyond ±{HUGE_BOUND:g}. If that bound is real, add rescale_actions:true"
            )
        overrides["rescale_actions"] = (rescale or needs_unit_range) and not spaces.has_unit_actions
    return settings.model_copy(update=overrides)


def _get_evaluation_fields(eval_freq: int | str | None, config: RunConfig) -> dict[str, Any]:
    if eval_freq is None:
        default_freq = math.ceil(config.settings.n_timesteps / EVALUATIONS_PER_RUN)
        return {"eval_freq": default_freq, "max_eval_fraction": MAX_EVALUATION_FRACTION}
    is_disabled = str(eval_freq) in ("0", "-1")
    return {"eval_freq": None if is_disabled else eval_freq, "max_eval_fraction": None}


def _check_snapshot_count(config: RunConfig) -> None:
    if config.save_freq:
        settings = config.settings
        n_snapshots = settings.total_steps // max(config.save_freq, settings.rollout_size)
        if n_snapshots > MAX_SNAPSHOTS:
            raise InputError(
                f"--save-freq {config.save_freq} would keep {n_snapshots:,} snapshots of a run,"
                f" over the limit of {MAX_SNAPSHOTS:,}"
            )
