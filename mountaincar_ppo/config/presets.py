"""Preset lookup in a settings file: by environment, preset name and algorithm section."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym

from mountaincar_ppo import scripts
from mountaincar_ppo.config import rl_zoo
from mountaincar_ppo.config.algorithms import ALGORITHMS, SB3_PPO
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import (
    SETTING_KEYS,
    TASK_KEYS,
    Settings,
    check_keys,
    create_settings,
    get_setting_keys,
)
from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.config.yaml_io import dump_yaml, read_yaml
from mountaincar_ppo.errors import InputError, create_unknown_name_error
from wrappers.stack import MOUNTAIN_CAR

BUNDLED_PRESETS = scripts.DIRECTORY / "hyperparams.yml"
GENERAL_PURPOSE_PRESETS: dict[str, Any] = {"default": {"normalize": True, "rescale_actions": True}}
DEFAULT_ENV = MOUNTAIN_CAR
SECTION_NAMES = [name for name, algorithm in ALGORITHMS.items() if algorithm.has_section]


class Presets:
    """The presets of one environment in a settings file.

    `warning` is set if the file has no entry for the environment, and fallback settings apply.

    :param env: The environment id.
    :param path: A YAML file in this project's or RL Zoo's format. The default is hyperparams.yml.
    :raises InputError: If the file cannot be read, or its structure is invalid.
    """

    def __init__(self, env: str, path: str | PathLike[str] | None = None) -> None:
        self.env = env
        self.path = Path(path or BUNDLED_PRESETS)
        if self.path.suffix == ".py":
            raise InputError(f"{self.path}: Python settings files are not supported; use YAML")
        entries = _require_mapping(read_yaml(self.path), str(self.path))
        if rl_zoo.is_entry(entries):  # A single entry without an environment id.
            entries = {env: entries}
        entry_key = self._find_entry_key(entries)
        self.warning = self._format_fallback_warning(entry_key, entries)
        entry = GENERAL_PURPOSE_PRESETS if entry_key is None else entries[entry_key]
        if rl_zoo.is_entry(entry):
            entry = {"default": entry}
        self._presets = _require_mapping(entry, f"{self.path}: {entry_key}")
        for name, values in self._presets.items():
            if name in SETTING_KEYS and not isinstance(values, dict):
                raise InputError(f"{self.path}: put {name} under a preset name, such as `default:`")

    @property
    def names(self) -> list[str]:
        """The preset names, in file order."""
        return list(self._presets)

    def get_settings(
        self, preset: str, algo: str, overrides: Mapping[str, Any] | None = None
    ) -> Settings:
        """Return the validated settings of a preset for one algorithm.

        :param preset: The preset name.
        :param algo: The algorithm name.
        :param overrides: Settings that replace the preset's.
        :return: The preset's settings, overridden by its section for `algo`.
        :raises InputError: If `preset` or `algo` is unknown, or a setting is invalid.
        """
        if algo not in ALGORITHMS:
            raise create_unknown_name_error("algorithm", algo, ALGORITHMS)
        if preset not in self._presets:
            raise create_unknown_name_error(f"{self.env} preset", preset, self._presets)
        try:
            return create_settings(self._get_values(preset, algo) | dict(overrides or {}), algo)
        except InputError as error:
            raise InputError(f"{self.path}: {self.env}, preset {preset}: {error}") from None

    def format_difference(self, base: str, preset: str) -> str:
        """Format the settings in which `preset` differs from `base`."""
        base_values = self.get_settings(base, SB3_PPO).to_dict(SB3_PPO)
        preset_values = self.get_settings(preset, SB3_PPO).to_dict(SB3_PPO)
        differences = [
            f"{key}: {format_value(preset_values[key])}"
            for key in preset_values
            if preset_values[key] != base_values.get(key)
        ]
        return ", ".join(differences) or "nothing"

    def _get_values(self, preset: str, algo: str) -> dict[str, Any]:
        """Return the unvalidated values of `preset` that apply to `algo`."""
        values = _require_mapping(self._presets[preset], "the preset")
        if rl_zoo.is_entry(values):
            values = rl_zoo.convert_entry(values, algo)
            if ALGORITHMS[algo].is_inhouse:
                values.pop("callback", None)
            return values
        sections = {
            name: _require_mapping(values.pop(name), name)
            for name in SECTION_NAMES
            if name in values
        }
        check_keys(values, SB3_PPO)
        for name, section in sections.items():
            check_keys(section, name)
        keys = TASK_KEYS if ALGORITHMS[algo].is_generic else get_setting_keys(algo)
        shared = {key: value for key, value in values.items() if key in keys}
        if algo == SB3_PPO:  # The top level is its section, which may hold constructor arguments.
            shared = values
        return shared | sections.get(algo, {})

    def _format_fallback_warning(
        self, entry_key: str | None, entries: Mapping[str, Any]
    ) -> str | None:
        """Return a warning if the environment has no entry and uses fallback settings."""
        if entry_key not in (None, "default"):
            return None
        fallback = "its default entry" if entry_key else "general-purpose settings"
        bare_id = self.env.rpartition(":")[2]
        env_name = bare_id.rpartition("-v")[0]
        other_versions = [name for name in entries if name.startswith(f"{env_name}-v")]
        hint = f" (only for {', '.join(other_versions)})" if other_versions else ""
        return f"{self.path.name} has no entry for {self.env}{hint}; using {fallback}."

    def _find_entry_key(self, entries: Mapping[str, Any]) -> str | None:
        """Return the top-level key that applies to the environment, or None if there is none."""
        bare_id = self.env.rpartition(":")[2]
        for name in (self.env, bare_id):
            if name in entries:
                return name
        if rl_zoo.is_entry(entries.get("default")):
            return "default"
        # Reject a misspelled key, which would otherwise select the fallback settings.
        unregistered = [name for name in entries if name not in gym.registry and ":" not in name]
        for name in unregistered:
            if name in SETTING_KEYS or name == "default":
                raise InputError(f"{self.path}: put {name} under an environment id and a preset")
            if SequenceMatcher(None, name.lower(), bare_id.lower()).ratio() > 0.85:
                raise InputError(
                    f"{self.path}: {create_unknown_name_error('environment', name, [bare_id])}"
                )
        return None


def is_general_purpose(settings: Settings) -> bool:
    """Return whether these are the settings of an environment without a preset."""
    return settings == Settings(
        **GENERAL_PURPOSE_PRESETS["default"], n_timesteps=settings.n_timesteps
    )


def format_preset(config: RunConfig, name: str) -> str:
    """Format the non-default settings of `config` as a settings file with the preset `name`."""
    values = config.settings.to_dict(config.algo)
    defaults = Settings().to_dict(config.algo)
    preset = {key: value for key, value in values.items() if (key, value) not in defaults.items()}
    if config.algo in SECTION_NAMES:
        preset = {config.algo: preset}
    return dump_yaml({config.env: {name: preset}})


def _require_mapping(value: object, location: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{location} should be a mapping (`key: value` lines), got {value!r:.60}")
    return {str(key): item for key, item in value.items()}
