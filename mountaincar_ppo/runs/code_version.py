"""The version of the code that a run used: checksums of its source and data files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

import wrappers
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.caller_context import Definitions
from mountaincar_ppo.envs.file_tracking import (
    PACKAGE_DIRECTORY,
    compute_checksum,
    compute_current_checksum,
    hash_values,
)

CODE_VERSION = "code_version.json"
UNRECORDED = "unrecorded"
ID_LENGTH = 6

_WRAPPERS = Path(wrappers.__file__).resolve().parent
_CALLBACKS = _WRAPPERS.with_name("callbacks")  # Importing it would load torch.
_INHOUSE_DIRECTORIES = (PACKAGE_DIRECTORY / "inhouse", PACKAGE_DIRECTORY / "numerics", _WRAPPERS)
_SB3_DIRECTORIES = (PACKAGE_DIRECTORY / "sb3", _CALLBACKS, _WRAPPERS)

type Checksums = Mapping[str, str]


class CodeVersion(BaseModel, frozen=True):
    """The content of code_version.json. docs/run-directory.md describes the keys."""

    environment: dict[str, str] = {}  # A change here defines a new task.
    training: dict[str, str] = {}  # A change here adds a row to the same ranking.
    resumed_from: tuple[str, ...] = ()  # the ids of earlier versions that the run trained with
    wrappers_modify_env: bool = False

    @property
    def training_id(self) -> str:
        """The short id of the version of the trainer, wrappers and callbacks."""
        return format_id(self.training, *self.resumed_from)

    def conflicts_with(self, other: CodeVersion) -> bool:
        """Return whether the environments or the trainers differ."""
        return (
            is_conflict(self.environment, other.environment)
            or is_conflict(self.training, other.training)
            or self.resumed_from != other.resumed_from
        )

    def merge(self, other: CodeVersion) -> CodeVersion:
        """Return this version, extended by the files that only `other` has read."""
        environment = other.environment | self.environment
        training = other.training | self.training
        return self.model_copy(update={"environment": environment, "training": training})

    def continue_from(self, previous: CodeVersion) -> CodeVersion:
        """Return the version of a run that began with `previous`, and resumes with this code."""
        continued = self.model_copy(update={"resumed_from": previous.resumed_from})
        if not continued.conflicts_with(previous):
            return continued.merge(previous)
        previous_id = format_id(previous.environment | previous.training)
        return self.model_copy(update={"resumed_from": (*previous.resumed_from, previous_id)})

    def is_current(self, *configs: RunConfig) -> bool:
        """Return whether a new run of `configs` would have this version."""
        return not (self.resumed_from or self.list_changed_files(*configs))

    def list_changed_files(self, *configs: RunConfig) -> list[str]:
        """Return the names whose checksum is no longer as recorded. This imports nothing."""
        current_checksums = compute_trainer_checksums(configs[0].algorithm.is_inhouse)
        for definitions in map(capture_definitions, configs):
            current_checksums |= {**definitions.env_checksums, **definitions.training_checksums}
        return [
            name
            for name, checksum in (self.environment | self.training).items()
            if checksum != (current_checksums.get(name) or compute_current_checksum(name))
        ]


def is_conflict(first: Checksums, second: Checksums) -> bool:
    """Return whether two sets of checksums describe different code.

    Only the files in both count, because the files that a run reads can depend on its seed.

    >>> is_conflict({"env.py": "1", "a.csv": "2"}, {"env.py": "1", "b.csv": "3"})
    False
    >>> is_conflict({"env.py": "1"}, {"env.py": "2"}), is_conflict({"env.py": "1"}, {})
    (True, True)
    """
    shared_names = first.keys() & second.keys()
    if not shared_names:
        return bool(first or second)
    return any(first[name] != second[name] for name in shared_names)


def format_id(checksums: Checksums, *details: Any) -> str:
    """Return the short id that identifies a version in tables."""
    if checksums.keys() == {UNRECORDED}:
        return UNRECORDED
    return hash_values([*sorted(checksums.items()), *details])[:ID_LENGTH]


def capture_definitions(config: RunConfig) -> Definitions:
    """Collect what a worker needs from the calling script or notebook to train `config`."""
    return Definitions.capture(config.env, config.class_specs)


def compute_trainer_checksums(is_inhouse: bool) -> dict[str, str]:
    """Return one checksum for each source directory that a trainer uses."""
    return {
        f"{directory.name}/": hash_values(map(compute_checksum, sorted(directory.rglob("*.py"))))
        for directory in (_INHOUSE_DIRECTORIES if is_inhouse else _SB3_DIRECTORIES)
    }


def get_source_mtimes() -> list[int]:
    """Return the modification times of the project's source files, to detect an edit cheaply."""
    directories = (PACKAGE_DIRECTORY, _WRAPPERS, _CALLBACKS)
    return [path.stat().st_mtime_ns for root in directories for path in root.rglob("*.py")]
