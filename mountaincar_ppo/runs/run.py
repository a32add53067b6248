"""Access to one run directory. docs/run-directory.md describes the format."""

import io
import json
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, TypeAdapter

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import validate_model
from mountaincar_ppo.config.yaml_io import read_yaml
from mountaincar_ppo.envs.baselines import Baseline, get_builtin_baseline
from mountaincar_ppo.envs.policy_evaluation import EvaluationResult
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Arrays, extract_prefixed
from mountaincar_ppo.runs import logger, provenance
from mountaincar_ppo.runs.code_version import CODE_VERSION, UNRECORDED, CodeVersion
from mountaincar_ppo.runs.file_utils import lock_directory, wrap_read_errors, write_atomically
from mountaincar_ppo.runs.migrations import (
    convert_fingerprint,
    from_document,
    infer_failure_kind,
    migrate_trained_agent,
    read_checkpoint_config,
)
from mountaincar_ppo.runs.tensorboard import get_first_event_filename

CONFIG, SUMMARY, NOTES = "config.yml", "summary.json", "notes.txt"
ERROR, FAILURE = "error.txt", "failure.json"
FINGERPRINT = "fingerprint.json"  # in formats 3 and 4
INITIAL, FINAL, BEST, CHECKPOINT = "initial.npz", "final.npz", "best.npz", "checkpoint.npz"
SB3_MODEL, SB3_NORMALIZER = SB3_FILES = ("model.zip", "vecnormalize.pkl")

# Only "divergence" is a result of the settings. "infrastructure" is a crash, or no disk or RAM.
type FailureKind = Literal["divergence", "infrastructure", "exception"]


class Summary(BaseModel):
    """The content of summary.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    algo: str
    preset: str
    env: str
    seed: int
    timesteps: int
    train_seconds: PositiveFloat
    episodes: int
    eval: EvaluationResult
    eval_on_preset_task: EvaluationResult | None = None  # if it trained on another task
    baseline: Baseline | None = None  # if computing it later would run custom code

    @property
    def score(self) -> EvaluationResult:
        """The evaluation by which the run is ranked."""
        return self.eval_on_preset_task or self.eval

    @property
    def steps_per_second(self) -> float:
        return self.timesteps / self.train_seconds


class Reevaluation(NamedTuple):
    """A run's results on the current environment. They are never stored."""

    summary: Summary
    wrappers_modify_env: bool


@dataclass(frozen=True)
class Run:
    """A handle on a run directory. An unreadable file raises an `InputError` that names it.

    :param path: The run directory.
    :param reevaluation: Results that replace the stored ones.
    """

    path: Path
    reevaluation: Reevaluation | None = field(default=None, compare=False, repr=False)

    @cached_property
    def config(self) -> RunConfig:
        """The content of config.yml, migrated to the current format."""
        with wrap_read_errors(self.path / CONFIG):
            config = from_document(self._document)
        if config.trained_agent and not config.agent_checksum:
            agent = self.read_arrays(INITIAL)
            with wrap_read_errors(self.path / INITIAL):
                return migrate_trained_agent(config, agent)
        return config

    @cached_property
    def versions(self) -> dict[str, str]:
        """The versions, at creation, of the packages that can affect its results."""
        with wrap_read_errors(self.path / CONFIG):
            return provenance.select_versions(
                self.config.algorithm, self._document.get("versions", {})
            )

    @property
    def tensorboard_offset(self) -> int:
        """The trained agent's step count, or 0 in format 2, whose curves did not include it."""
        return self.config.agent_steps if "agent_steps" in self._document else 0

    @property
    def command(self) -> str:
        return str(self._document.get("command"))

    @cached_property
    def _document(self) -> Any:
        # Up to format 2, the text "no" was written without quotes.
        return read_yaml(self.path / CONFIG, yaml11_booleans=False)

    @property
    def short_name(self) -> str:
        return get_short_name(self.path)

    @property
    def finished(self) -> bool:
        return (self.path / SUMMARY).exists()

    @property
    def status(self) -> str:
        """One of `finished`, `failed` and `unfinished`."""
        if self.finished:
            return "finished"
        return "failed" if (self.path / ERROR).exists() else "unfinished"

    @property
    def failure_kind(self) -> str | None:
        """A `FailureKind`, or None unless the run has failed."""
        if self.status != "failed":
            return None
        if not (path := self.path / FAILURE).exists():
            return infer_failure_kind((self.path / ERROR).read_text("utf-8", errors="replace"))
        with wrap_read_errors(path):
            return str(json.loads(path.read_bytes())["kind"])

    @property
    def code_version(self) -> CodeVersion:
        """The checksums of the code that it used, which can change until the run finishes."""
        return self._final_code_version if self.finished else self._read_code_version()

    @cached_property
    def _final_code_version(self) -> CodeVersion:
        return self._read_code_version()

    def _read_code_version(self) -> CodeVersion:
        if (self.path / CODE_VERSION).exists():
            return read_code_version(self.path)
        if not self._fingerprint:
            return CodeVersion(training={UNRECORDED: ""})
        with wrap_read_errors(self.path / FINGERPRINT):
            return convert_fingerprint(self._fingerprint)

    @cached_property
    def _fingerprint(self) -> Any:
        path = self.path / FINGERPRINT
        with wrap_read_errors(path):
            return json.loads(path.read_bytes()) if path.exists() else None

    @cached_property
    def evaluation_task(self) -> Task:
        """The task of its final evaluation."""
        source = self.reevaluation or self.code_version
        return get_evaluation_task(self.config, source.wrappers_modify_env)

    @property
    def n_eval_episodes(self) -> int:
        """The number of episodes in its final evaluation."""
        return self.summary.score.episodes if self.finished else self.config.final_eval_episodes

    @property
    def stored_baseline(self) -> Baseline | None:
        """The baseline on the environment as it was at the final evaluation, if one was stored."""
        if self.finished and self.summary.baseline:
            return self.summary.baseline
        if not self._fingerprint:
            return None
        with wrap_read_errors(self.path / FINGERPRINT):
            return TypeAdapter(Baseline).validate_python(self._fingerprint["baseline"])

    @property
    def baseline(self) -> Baseline:
        """The random policy's result and the reward threshold, on its evaluation task."""
        return self.stored_baseline or get_builtin_baseline(
            self.evaluation_task, self.n_eval_episodes
        )

    @cached_property
    def summary(self) -> Summary:
        if self.reevaluation:
            return self.reevaluation.summary
        path = self.path / SUMMARY
        with wrap_read_errors(path):
            return validate_model(Summary, json.loads(path.read_bytes()))

    @property
    def total_timesteps(self) -> int:
        """The step count, including that of the trained agent from which it started."""
        return self.config.agent_steps + self.summary.timesteps

    def read_episodes(self) -> Arrays:
        """Read a finished run's episodes.csv, and validate its row count."""
        path = self.path / logger.EPISODES
        columns = logger.read_columns(path)
        n_rows = len(columns["step"])
        if n_rows != self.summary.episodes:
            raise InputError(f"{path}: {n_rows} rows for {self.summary.episodes} episodes")
        return columns

    def list_snapshot_steps(self) -> list[int]:
        matches = (
            re.fullmatch(r"snapshot_([1-9]\d*)\.npz", path.name) for path in self.path.iterdir()
        )
        return sorted(int(match[1]) for match in matches if match)

    def read_updates(self) -> Arrays:
        return logger.read_columns(self.path / logger.UPDATES)

    def read_checkpoint(self) -> tuple[Arrays, dict[str, Any]]:
        """Read checkpoint.npz.

        :return: The trainer state and the recorder state.
        :raises InputError: If the file is corrupt, or config.yml was changed after it was saved.
        """
        arrays = self.read_arrays(CHECKPOINT)
        with wrap_read_errors(self.path / CHECKPOINT):
            recorder_state = json.loads(arrays["recorder"].item())
            saved_config = read_checkpoint_config(recorder_state, self._document, self.path)
        saved_values = saved_config.get_identity() | saved_config.settings.to_dict(
            saved_config.algo
        )
        current_values = self.config.get_identity() | self.config.settings.to_dict(self.config.algo)
        for key, value in saved_values.items():
            if key != "preset" and value != current_values.get(key):
                raise InputError(
                    f"{self.path / CONFIG} was changed after the checkpoint: {key} was"
                    f" {value}. Restore that value, or delete {CHECKPOINT} to train from scratch"
                )
        return extract_prefixed("trainer.", arrays), recorder_state

    def read_notes(self) -> list[str]:
        """Read the warnings that apply to the run's results."""
        path = self.path / NOTES
        with wrap_read_errors(path):
            return path.read_text(encoding="utf-8").splitlines() if path.exists() else []

    def add_note(self, text: str) -> None:
        """Append `text` to notes.txt, unless it is already there."""
        if text not in (notes := self.read_notes()):
            self.write(NOTES, "".join(f"{line}\n" for line in [*notes, text]).encode())

    def format_version_changes(self) -> str:
        """Describe the package versions that have changed since the run was created."""
        installed = provenance.select_versions(
            self.config.algorithm, provenance.get_installed_versions()
        )
        return provenance.format_version_changes(self.versions, installed)

    def get_creation_sort_key(self) -> tuple[str, int, str]:
        return get_first_event_filename(self.path), len(self.path.name), self.path.name

    def read_arrays(self, name: str) -> Arrays:
        return read_arrays(self.path / name)

    def write_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        """Write `arrays` to the npz file `name` atomically."""
        self.write(name, serialize_arrays(arrays))

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, content)

    def finish(self, summary: Summary) -> None:
        """Mark the run as finished, and delete its checkpoint. Write all other files first."""
        fields = {name: _to_json(value) for name, value in summary if value is not None}
        self.write(SUMMARY, (json.dumps(fields, indent=2) + "\n").encode())
        (self.path / CHECKPOINT).unlink(missing_ok=True)

    def fail(self, kind: FailureKind, text: str) -> None:
        """Mark the run as failed. This never raises, because the cause may be a full disk."""
        with suppress(OSError):
            self.write(FAILURE, json.dumps({"kind": kind}).encode())
            self.write(ERROR, text.encode())

    def lock(self) -> AbstractContextManager[None]:
        """Return a context manager that holds an exclusive lock on the run directory."""
        return lock_directory(self.path)


def get_evaluation_task(config: RunConfig, wrappers_modify_env: bool) -> Task:
    """Return the task on which a run is ranked."""
    task = Task.from_preset(config)
    return (
        task.with_evaluation_wrappers(config.settings.env_wrapper) if wrappers_modify_env else task
    )


def get_snapshot_filename(step: int) -> str:
    return f"snapshot_{step}.npz"


def get_short_name(path: Path) -> str:
    """Return the last two components of `path`: the variant and the run."""
    return Path(path.parent.name, path.name).as_posix()


def serialize_arrays(arrays: dict[str, Any]) -> bytes:
    """Return the content of an .npz file that loads without pickle."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def read_arrays(path: Path) -> Arrays:
    """Read an npz file without unpickling."""
    with wrap_read_errors(path), path.open("rb") as file:
        archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
        return {key: np.asarray(archive[key]) for key in archive}


def read_code_version(directory: Path) -> CodeVersion:
    """Read the code_version.json of a run or a search."""
    path = directory / CODE_VERSION
    with wrap_read_errors(path):
        return validate_model(CodeVersion, json.loads(path.read_bytes()))


def _to_json(value: Any) -> Any:
    if isinstance(value, EvaluationResult | Baseline):
        return {name: _to_json(item) for name, item in value._asdict().items() if item != {}}
    return value
