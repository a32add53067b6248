"""The run directory of a user's script. It has episodes and events, but no settings or policy."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from mountaincar_ppo.config.run_config import Name
from mountaincar_ppo.config.settings import validate_model
from mountaincar_ppo.config.values import Arguments
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Arrays
from mountaincar_ppo.runs import logger
from mountaincar_ppo.runs.file_utils import wrap_read_errors, write_atomically
from mountaincar_ppo.runs.run import ERROR

SCRIPT = "script.json"


class ScriptRunConfig(BaseModel):
    """The content of script.json."""

    model_config = ConfigDict(frozen=True, validate_default=True)

    format_version: Literal[1] = 1
    script: Name
    arguments: tuple[str, ...]
    checksum: str  # of its source, so that runs from before and after an edit are not pooled
    seed: int
    env: Name
    preset: Name
    # These three define the preset's task, whose step penalty is included in the returns.
    step_penalty: float
    max_episode_steps: int | None
    env_kwargs: Arguments = Field({})
    script_time_limit: int | None = Field(alias="own_time_limit")
    timesteps: Annotated[int, Field(ge=0)] | None = None  # None until it finishes

    @property
    def task(self) -> Task:
        return Task(self.env, self.step_penalty, self.max_episode_steps, self.env_kwargs)

    @property
    def variant(self) -> str:
        return " ".join([self.script, *map(_escape_unprintable, self.arguments)])

    def to_bytes(self) -> bytes:
        return (self.model_dump_json(indent=2, by_alias=True) + "\n").encode()


@dataclass(frozen=True)
class ScriptRun:
    """A handle on the run directory of a script."""

    path: Path

    @cached_property
    def config(self) -> ScriptRunConfig:
        with wrap_read_errors(self.path / SCRIPT):
            return validate_model(ScriptRunConfig, json.loads((self.path / SCRIPT).read_bytes()))

    @property
    def status(self) -> str:
        if self.config.timesteps is not None:
            return "finished"
        return "failed" if (self.path / ERROR).exists() else "unfinished"

    def read_episodes(self) -> Arrays:
        return logger.read_columns(self.path / logger.EPISODES)

    def finish(self, timesteps: int) -> None:
        """Mark the run as finished by storing its step count."""
        config = self.config.model_copy(update={"timesteps": timesteps})
        write_atomically(self.path / SCRIPT, config.to_bytes())
        vars(self)["config"] = config  # Update the `cached_property`.


def _escape_unprintable(argument: str) -> str:
    return argument if argument.isprintable() else repr(argument)
