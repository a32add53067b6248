"""The TensorBoard output that custom callbacks find in their logger."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import TensorBoardOutputFormat

SummarySink = Callable[[int, Any], None]
# TensorBoard's Python loader follows only the last event file of a directory, so torch's files
# cannot share a directory with the run's.
EVENT_DIRECTORY = "callback_events"


class CallbackOutputFormat(TensorBoardOutputFormat):
    """SB3's TensorBoard output with torch's `SummaryWriter`, redirected to a run's event file.

    Summaries go to `sink`. Torch itself writes the rest, such as the data of `add_graph` and
    `add_scalars`, under `EVENT_DIRECTORY`.

    :param sink: Called with the step and the `Summary` protocol buffer.
    :param run_directory: The directory of the run.
    :param file_sizes: The result of `get_file_sizes` at the checkpoint that training resumes from.
        Events that were written after it are discarded.
    """

    def __init__(
        self, sink: SummarySink, run_directory: Path, file_sizes: Mapping[str, int]
    ) -> None:
        self._sink = sink
        self._directory = run_directory / EVENT_DIRECTORY
        self._logged_values: dict[str, Any] = {}
        existing_files = self._list_event_files()
        for name, path in existing_files.items():
            os.truncate(path, min(file_sizes.get(name, 0), path.stat().st_size))
        super().__init__(str(self._directory))
        self._header_sizes = {
            path: path.stat().st_size
            for name, path in self._list_event_files().items()
            if name not in existing_files
        }
        vars(self.writer.file_writer)["add_summary"] = self._forward_summary

    def mark_as_logged(self, values: Mapping[str, Any]) -> None:
        """Exclude `values` from the next `write`, unless a callback records them again."""
        self._logged_values = dict(values)

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, Any], step: int = 0
    ) -> None:
        tags = [tag for tag in key_values if key_values[tag] is not self._logged_values.get(tag)]
        self._logged_values = {}
        values = {tag: key_values[tag] for tag in tags}
        excluded = {tag: key_excluded[tag] for tag in tags}
        super().write(values, excluded, step)

    def get_file_sizes(self) -> dict[str, int]:
        """Flush torch's event files, and return their sizes in bytes by relative path."""
        self.writer.flush()
        return {name: path.stat().st_size for name, path in self._list_event_files().items()}

    def close(self) -> None:
        """Close the writer, and remove its file if unused: TensorBoard would list an empty run."""
        super().close()
        with suppress(OSError):  # The directory is not empty, or a callback has removed it.
            for path, header_size in self._header_sizes.items():
                if path.stat().st_size == header_size:
                    path.unlink()
            self._directory.rmdir()

    def _forward_summary(
        self, summary: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        self._sink(int(global_step or 0), summary)

    def _list_event_files(self) -> dict[str, Path]:
        if self._directory.is_symlink():  # Truncation must not affect files outside the run.
            return {}
        paths = self._directory.rglob("events.out.tfevents.*")
        return {
            path.relative_to(self._directory).as_posix(): path
            for path in paths
            if path.is_file(follow_symlinks=False)
        }
