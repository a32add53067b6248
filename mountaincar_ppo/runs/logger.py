"""The append-only logs of a run: episodes.csv, updates.csv and the TensorBoard event files."""

import csv
import io
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mountaincar_ppo.envs.info_metrics import get_column_names
from mountaincar_ppo.envs.policy_evaluation import Episode
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Arrays
from mountaincar_ppo.runs import tensorboard
from mountaincar_ppo.runs.file_utils import escape_csv_formula, wrap_read_errors

EPISODES, UPDATES = "episodes.csv", "updates.csv"
MIN_FLUSH_INTERVAL_SECONDS = 0.1


class UpdateRow(NamedTuple):
    """A row of updates.csv. A missing value is NaN, and is written as an empty cell."""

    step: float
    seconds: float
    last10_return: float
    best_return: float
    std: float
    approx_kl: float


COLUMNS = {
    EPISODES: ("step", "shaped_return", "raw_return", "length", "success"),
    UPDATES: UpdateRow._fields,
}


class LogOffsets(NamedTuple):
    """The step and the log sizes in bytes at a checkpoint."""

    step: int
    sizes: Sequence[int]  # of episodes.csv, updates.csv, and the event files together


class RunLogger(ExitStack):
    """Appends to the logs. A row is flushed unless the last flush was very recent.

    :param directory: The run directory.
    :param description: Encoded events that are written at the start of a new log.
    :param resume_offsets: Truncate the logs to these offsets and continue. None starts new logs.
    :param step_offset: Added to TensorBoard's steps, to continue the curves of a trained agent.
    :param info_keywords: The keys of `info` that get a column in episodes.csv.
    :raises InputError: If a log is a symbolic link, or is shorter than its offset.
    """

    def __init__(
        self,
        directory: Path,
        description: bytes,
        resume_offsets: LogOffsets | None = None,
        step_offset: int = 0,
        info_keywords: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._step_offset = step_offset
        self._next_flush_time = 0.0
        self._column_names = get_column_names(info_keywords)
        # A running TensorBoard has read past the truncation point, and polls a renamed file
        # indefinitely. So the old event files remain, and a new one purges the stale steps.
        event_files = [
            *tensorboard.list_event_files(directory),
            tensorboard.get_next_event_path(directory),
        ]
        self._paths_by_log = [[directory / EPISODES], [directory / UPDATES], event_files]
        sizes = resume_offsets.sizes if resume_offsets else (0, 0, 0)
        truncations = []
        for paths, size in zip(self._paths_by_log, sizes, strict=True):
            truncations += _get_truncation_sizes(paths, size)
        # Truncate only after validating every log, so that an error leaves all of them intact.
        for path, size in truncations:
            os.truncate(path, size)

        self._episodes = self.enter_context((directory / EPISODES).open("ab"))
        self._updates = self.enter_context((directory / UPDATES).open("ab"))
        self._events = self.enter_context(event_files[-1].open("ab"))
        if resume_offsets:
            self.log_event(tensorboard.encode_start_events(step_offset + resume_offsets.step + 1))
        else:
            self.log_event(tensorboard.encode_start_events(0) + description)
            episode_columns = [*COLUMNS[EPISODES], *self._column_names.values()]
            self._episodes.write(_encode_csv_header(episode_columns))
            self._updates.write(_encode_csv_header(COLUMNS[UPDATES]))
        self.flush()

    def log_episode(self, step: int, episode: Episode) -> None:
        """Write `episode` to episodes.csv and to the `episode/*` tags."""
        metrics = episode._asdict()
        for keyword, value in metrics.pop("info").items():
            metrics[self._column_names[keyword]] = value
        self._episodes.write(_encode_csv_row((step, *metrics.values())))
        self.log_scalars(step, {f"episode/{name}": value for name, value in metrics.items()})
        self._flush_if_due()

    def log_update(self, row: UpdateRow) -> None:
        """Write `row` to updates.csv."""
        self._updates.write(_encode_csv_row(row))
        self._flush_if_due()

    def log_scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        """Write the values that are not None to TensorBoard."""
        scalars = {tag: value for tag, value in values.items() if value is not None}
        self._events.write(tensorboard.encode_scalars_event(self._step_offset + step, scalars))

    def log_summary(self, step: int, summary: object) -> None:
        self.log_event(tensorboard.encode_summary_event(self._step_offset + step, summary))

    def log_event(self, event: bytes) -> None:
        self._events.write(event)
        self._events.flush()

    def flush(self) -> None:
        """Make the buffered rows and scalars visible to other processes."""
        for file in (self._episodes, self._updates, self._events):
            file.flush()

    def sync(self) -> list[int]:
        """Flush the logs to disk, and return their sizes in bytes."""
        self.flush()
        for file in (self._episodes, self._updates, self._events):
            os.fsync(file.fileno())
        return [sum(path.stat().st_size for path in paths) for paths in self._paths_by_log]

    def _flush_if_due(self) -> None:
        """Limit the flush rate, because an update can take less than a millisecond."""
        now = time.perf_counter()
        if now >= self._next_flush_time:
            self.flush()
            self._next_flush_time = now + MIN_FLUSH_INTERVAL_SECONDS


def read_columns(path: Path) -> Arrays:
    """Read the built-in columns of episodes.csv or updates.csv, with NaN for empty cells."""
    names = COLUMNS[path.name]
    with wrap_read_errors(path):
        text = path.read_text(encoding="utf-8-sig")
        header, *lines = text.splitlines()
        (column_names,) = csv.reader([header])
        if column_names[: len(names)] != list(names):
            raise InputError(f"the header must start with {','.join(names)}")
        if not text.endswith("\n"):
            raise InputError("truncated in the middle of a row")
        rows = [_parse_csv_row(line)[: len(names)] for line in lines if line]
        cells = np.array(rows).reshape(len(rows), len(names))
        if not np.isfinite(cells[:, :2]).all():
            raise InputError(f"every row must have a finite {names[0]} and {names[1]}")
        return dict(zip(names, cells.T, strict=True))


def read_last_update(directory: Path) -> UpdateRow | None:
    """Read the last complete row of updates.csv, which another process may be appending to."""
    try:
        with (directory / UPDATES).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 512))
            *_, last_complete_line, _ = file.read().decode().split("\n")
        return UpdateRow._make(_parse_csv_row(last_complete_line))
    except OSError, ValueError, TypeError:  # no row yet
        return None


def _encode_csv_header(names: Iterable[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(map(escape_csv_formula, names))
    return text.getvalue().encode()


def _encode_csv_row(row: Iterable[float | None]) -> bytes:
    # Adding 0 converts True to 1.
    cells = ["" if value is None or math.isnan(value) else str(value + 0) for value in row]
    return (",".join(cells) + "\n").encode()


def _parse_csv_row(line: str) -> list[float]:
    return [float(cell or "nan") for cell in line.split(",")]


def _get_truncation_sizes(paths: Sequence[Path], size: int) -> list[tuple[Path, int]]:
    """Return the size of each file of one log, after truncating the log to `size` bytes."""
    truncations = []
    remaining = size
    for path in paths:
        if path.is_symlink():  # truncating would modify a file outside the run
            raise InputError(f"{path}: a log cannot be a symbolic link")
        if path.exists():
            new_size = min(remaining, path.stat().st_size)
            truncations.append((path, new_size))
            remaining -= new_size
    if remaining:
        raise InputError(f"{paths[0]}: truncated or missing; the checkpoint expects {size} bytes")
    return truncations
