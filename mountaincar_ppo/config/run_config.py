"""The complete configuration of one training run."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from mountaincar_ppo.config.algorithms import ALGORITHMS, Algorithm, is_class_key
from mountaincar_ppo.config.settings import Settings, create_settings, has_time_limit
from mountaincar_ppo.config.values import Arguments, Count, Fraction, Integer, format_value
from mountaincar_ppo.errors import InputError

# Evaluation seeds are larger, so that training and evaluation episodes never share a seed.
MAX_SEED = 999_999_999
MAX_RUNS = 10_000  # per command
EVALUATION_EPISODES, CUSTOM_ENV_EVALUATION_EPISODES = 100, 20
MAX_EVALUATION_EPISODES = 1_000_000

PRINTABLE_LINE_PATTERN = r"^[^\x00-\x1f\x7f-\x9f]+$"
Name = Annotated[str, Field(max_length=200, pattern=PRINTABLE_LINE_PATTERN)]
# Importing one of torch's layers or optimizers runs none of the user's code.
TORCH_CLASS_PATTERN = re.compile(
    r"\w+|(nn|torch\.nn(\.modules\.activation)?|torch\.optim)\.[A-Z]\w*"
)


class ConfigKey(NamedTuple):
    """The fields that identify a configuration. It excludes the seed, names and paths."""

    env: str
    algo: str
    settings: Settings
    agent_checksum: str | None
    # The evaluation task
    preset_step_penalty: float
    preset_max_episode_steps: int | None
    final_eval_episodes: int


class RunConfig(BaseModel):
    """The configuration of one run, as stored in config.yml. An alias is a field's stored key.

    :param algo: The algorithm name.
    :param env: The environment id.
    :param preset: The preset name.
    :param seed: The training seed.
    :param eval_freq: The steps between periodic evaluations, or None for none.
    :param max_eval_fraction: The maximum ratio of periodic evaluation steps to training steps.
    :param save_freq: The steps between snapshots, or None for none.
    :param final_eval_episodes: The number of episodes in the final evaluation.
    :param vec_env: How the sub-environments run, or None for the environment's default.
    :param settings: The preset's settings, with the overrides applied.
    :param overridden_preset_values: The preset's value of each overridden setting.
    :param trained_agent: The path of the run whose model initializes this one.
    :param agent_checksum: The checksum of that model.
    :param agent_steps: The number of steps for which that model was trained.
    """

    model_config = ConfigDict(
        frozen=True, validate_default=True, validate_by_name=True, serialize_by_alias=True
    )

    algo: str
    env: Name
    preset: Name
    seed: Annotated[Integer, Field(ge=0, le=MAX_SEED)] = 0
    eval_freq: Count | None = None
    max_eval_fraction: Annotated[Fraction | None, Field(alias="eval_share")] = None
    save_freq: Count | None = None
    final_eval_episodes: Annotated[Integer, Field(ge=1, le=MAX_EVALUATION_EPISODES)] = (
        EVALUATION_EPISODES
    )
    vec_env: Literal["dummy", "subproc"] | None = None
    settings: Settings
    overridden_preset_values: Annotated[Arguments, Field(alias="preset_had")] = Field({})
    trained_agent: Annotated[str, Field(pattern=PRINTABLE_LINE_PATTERN)] | None = None
    agent_checksum: Name | None = None
    agent_steps: Annotated[Integer, Field(ge=0)] = 0

    @field_validator("settings", mode="before")
    @classmethod
    def _create_settings(cls, value: Any, info: ValidationInfo) -> Any:
        return create_settings(value, info.data["algo"]) if isinstance(value, dict) else value

    @property
    def algo_name(self) -> str:
        """The value of `--algo`: the import path of a custom class, or else `algo`."""
        return self.settings.algo_class or self.algo

    @property
    def algorithm(self) -> Algorithm:
        """The properties of `algo`."""
        return ALGORITHMS[self.algo]

    @property
    def preset_settings(self) -> Settings:
        """The settings without the overrides."""
        if not self.overridden_preset_values:
            return self.settings
        values = self.settings.to_dict(self.algo) | self.overridden_preset_values
        # None stands for a constructor argument that the preset did not set.
        unset_keys = {key for key in self.settings.algo_kwargs if values[key] is None}
        return create_settings({key: values[key] for key in values.keys() - unset_keys}, self.algo)

    @property
    def config_key(self) -> ConfigKey:
        """A key that is equal for runs that differ only by seed."""
        preset = self.preset_settings
        return ConfigKey(
            self.env,
            self.algo,
            self.settings,
            self.agent_checksum,
            preset.step_penalty,
            preset.max_episode_steps,
            self.final_eval_episodes,
        )

    @property
    def overrides(self) -> list[str]:
        """The differences from the preset that affect training, as `key:value` strings."""
        values = self.settings.to_dict(self.algo)
        training_keys = [key for key in self.overridden_preset_values if key != "info_keywords"]
        overrides = [f"{key}:{format_value(values[key])}" for key in training_keys]
        if self.trained_agent:
            variant_and_run = PurePosixPath(self.trained_agent).parts[-2:]
            overrides.append(f"from:{'/'.join(variant_and_run)}")
        return overrides

    @property
    def variant(self) -> str:
        """The preset name, followed by the overrides."""
        return " ".join([self.preset, *self.overrides])

    @property
    def class_paths(self) -> list[str]:
        """The import paths that `algo_class`, `policy_kwargs` and constructor arguments name."""
        settings = self.settings
        values = {"algo_class": settings.algo_class, **settings.algo_kwargs}
        return list(_iter_class_paths(values | {"policy_kwargs": settings.policy_kwargs}))

    @property
    def class_specs(self) -> tuple[Any, ...]:
        """The wrappers, the callbacks and `class_paths`: all custom code but the environment."""
        return (*self.settings.env_wrapper, *self.settings.callback, *self.class_paths)

    def with_settings(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with `overrides` applied to its settings.

        :raises InputError: If the resulting settings are invalid.
        """
        if "max_episode_steps" in overrides and has_time_limit(overrides.get("env_kwargs")):
            raise InputError("max_episode_steps is given twice: as a setting and in env_kwargs")
        settings = create_settings(self.settings.to_dict(self.algo) | dict(overrides), self.algo)
        return self.model_copy(update={"settings": settings})

    @property
    def inexact_resume_reason(self) -> str | None:
        """Why a checkpoint cannot restore the algorithm's whole state, or None if it can."""
        if self.algorithm.is_generic or self.settings.algo_class:
            return (
                "it restores the weights, optimizers and any replay buffer, but not the rest of"
                f" the state of {self.algo_name}"
            )
        return None

    def get_identity(self) -> dict[str, Any]:
        """Return the fields that identify the run in summaries and result tables."""
        return {"algo": self.algo_name, "env": self.env, "preset": self.preset, "seed": self.seed}


def _iter_class_paths(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _iter_class_paths(value)
        elif is_class_key(key) and value and not TORCH_CLASS_PATTERN.fullmatch(str(value)):
            yield str(value)
