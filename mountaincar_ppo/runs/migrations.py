"""Migrations from every released run format. They apply on reading, and never change a file."""

import re
from pathlib import Path
from typing import Any

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import check_keys, get_setting_keys, validate_model
from mountaincar_ppo.config.yaml_io import parse_yaml
from mountaincar_ppo.envs.file_tracking import hash_values
from mountaincar_ppo.envs.spaces import unscale_action
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Arrays, hash_arrays
from mountaincar_ppo.runs.code_version import UNRECORDED, CodeVersion
from mountaincar_ppo.runs.tensorboard import list_event_files, read_settings_text

# The settings that each format added, with the values that reproduce the earlier behavior.
# These can differ from the current defaults.
ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    1: {},
    2: {
        "rescale_actions": False,
        "env_kwargs": {},
        "env_wrapper": [],
        "callback": [],
        "activation_fn": "tanh",
        "normalize_advantage": True,
        "target_kl": None,  # TRPO had it already
        "clip_range_vf": None,
    },
    3: {"bounds_loss_coef": 0.0},
    4: {"info_keywords": []},
    5: {"policy_kwargs": {}, "algo_class": None},
}


def to_document(config: RunConfig) -> dict[str, Any]:
    """Serialize `config` in the current format of config.yml."""
    fields = config.model_dump(mode="json") | {"settings": config.settings.to_dict(config.algo)}
    # format_version is the last key, so that any truncation removes it.
    return fields | {"format_version": max(ADDED_SETTINGS)}


def from_document(document: dict[str, Any]) -> RunConfig:
    """Parse a config.yml document of any format.

    Format 1 did not store overrides, so the settings of such a run count as its preset.

    :param document: The parsed YAML.
    :return: The config, including the settings that later formats added.
    :raises InputError: If the document is truncated or invalid, or has an unknown format version.
    """
    if "format_version" not in document:
        raise InputError("truncated: format_version is missing")
    version = document["format_version"]
    latest_version = max(ADDED_SETTINGS)
    if version > latest_version:
        raise InputError(
            f"format version {version!r:.20} is newer than this release's ({latest_version});"
            " upgrade mountaincar-ppo to open it"
        )
    if version not in ADDED_SETTINGS:
        raise InputError(f"unknown format version {version!r:.20}")
    keys = get_setting_keys(document["algo"])
    settings = document["settings"]
    for later_version in range(version + 1, latest_version + 1):
        added = {key: value for key, value in ADDED_SETTINGS[later_version].items() if key in keys}
        settings = added | settings
    # Otherwise a missing setting would silently take its default.
    if missing := set(keys) - set(settings):
        raise InputError(f"truncated: the setting {min(missing)} is missing")
    config = validate_model(RunConfig, document | {"settings": settings})
    check_keys(config.overridden_preset_values | settings, config.algo)
    return config


def read_checkpoint_config(
    recorder_state: dict[str, Any], document: dict[str, Any], directory: Path
) -> RunConfig:
    """Return the config at a checkpoint. For format 1, read its settings from the event file."""
    if "config" in recorder_state:
        return from_document(recorder_state["config"])
    settings = parse_yaml(read_settings_text(list_event_files(directory)[0]))
    return from_document(document | {"format_version": 1, "settings": settings})


def migrate_checkpoint_state(
    recorder_state: dict[str, Any], state: Arrays, bounds: Arrays
) -> Arrays:
    """Convert the episode actions of a format 2 SB3 checkpoint to the environment's units.

    With `rescale_actions`, that format stored them in [-1, 1].
    """
    document = recorder_state.get("config", {})
    if document.get("format_version") != 2:
        return state
    config = from_document(document)
    if config.algorithm.is_inhouse or not config.settings.rescale_actions:
        return state
    low, high = bounds["action_low"], bounds["action_high"]
    migrated = dict(state)
    for index in range(config.settings.n_envs):
        name = f"episodes.actions.{index}"
        migrated[name] = unscale_action(state[name].reshape(-1, len(low)), low, high)
    return migrated


def migrate_trained_agent(config: RunConfig, agent: Arrays) -> RunConfig:
    """Add the checksum and step count of `agent`, of which format 2 stored only the path.

    The step count is the sample count of the return statistics. Without `normalize`, it is 0.
    """
    steps = round(float(agent["ret_rms.count"]))
    return config.model_copy(update={"agent_checksum": hash_arrays(agent), "agent_steps": steps})


def convert_fingerprint(fingerprint: dict[str, Any]) -> CodeVersion:
    """Convert the fingerprint.json of formats 3 and 4, so that each trajectory counts as a file."""
    environment, training = (
        {
            f"<trajectory {name}>": hash_values(trajectory["outcomes"])
            for name, trajectory in trajectories.items()
        }
        for trajectories in (fingerprint["of_task"], fingerprint["of_wrappers"])
    )
    return CodeVersion(
        environment=environment,
        training=training | {UNRECORDED: ""},
        wrappers_modify_env=fingerprint["wrappers_change_the_task"],
    )


def infer_failure_kind(error_text: str) -> str:
    """Return the kind of failure from error.txt, which is the only record before format 5."""
    patterns = {
        "infrastructure": (
            r"its worker process died|.*HelperDiedError|MemoryError|OSError: .Errno (12|27|28|122)"
        ),
        "divergence": "FloatingPointError",
    }
    for kind, pattern in patterns.items():
        if re.search(f"^({pattern})", error_text, re.MULTILINE):
            return kind
    return "exception"
