"""The median and the quartiles of the training return over seeds, as TensorBoard runs.

Each has a directory beside its runs, with only event files. Run discovery and the HParams tab
therefore ignore it.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from mountaincar_ppo.errors import InputError
from mountaincar_ppo.reports.grouping import SeedGroup, group_runs
from mountaincar_ppo.reports.statistics import compute_moving_average
from mountaincar_ppo.runs import tensorboard
from mountaincar_ppo.runs.discovery import wrap_write_errors
from mountaincar_ppo.runs.file_utils import iter_numbered_paths, to_safe_filename
from mountaincar_ppo.runs.run import CONFIG, SUMMARY, Run

MEDIAN_PREFIX = "median_"
N_POINTS = 200


def write_median_curves(runs: Iterable[Run], log_directory: Path) -> None:
    """Write a curve for each group of several seeds in the directories that contain `runs`.

    :param runs: The runs of a command. Seeds that earlier commands trained are included.
    :param log_directory: Nothing is written outside of it.
    :raises InputError: If a directory is not writable.
    """
    for directory in dict.fromkeys(run.path.parent for run in runs):
        if directory.is_relative_to(log_directory):
            with wrap_write_errors(directory):
                _update_directory(directory)


def _update_directory(directory: Path) -> None:
    """Replace every median curve in a variant's directory."""
    events_by_path = {path: b"" for path in directory.iterdir() if _is_median_directory(path)}
    runs = sorted(_iter_finished_runs(directory), key=Run.get_creation_sort_key)
    for group in group_runs(runs):
        with suppress(InputError):  # Skip a group with a corrupt episodes.csv.
            if len(group.runs) > 1 and (events := _encode_quartile_events(group)):
                name = MEDIAN_PREFIX + to_safe_filename(group.config.algo).replace(".", "_")
                for path in iter_numbered_paths(directory / name):
                    is_available = path in events_by_path or not os.path.lexists(path)
                    if is_available and not events_by_path.get(path):
                        events_by_path[path] = events
                        break
    for path, events in events_by_path.items():
        _replace_events(path, events)


def _is_median_directory(path: Path) -> bool:
    """Return whether `path` has the prefix, and only regular event files. A run never does."""
    if not path.name.startswith(MEDIAN_PREFIX) or path.is_symlink() or not path.is_dir():
        return False
    event_files = [file for file in tensorboard.list_event_files(path) if not file.is_symlink()]
    return event_files == sorted(path.iterdir())


def _iter_finished_runs(directory: Path) -> Iterator[Run]:
    for path in directory.glob(f"*/{SUMMARY}"):
        run = Run(path.parent)
        with suppress(InputError):  # Skip a corrupt run, which another command has trained.
            if (run.path / CONFIG).exists() and run.summary and run.evaluation_task:
                yield run


def _encode_quartile_events(group: SeedGroup) -> bytes:
    """Encode the quartiles of the seeds' 10-episode moving averages, as in the report's plots."""
    if not all(len(steps) for steps, _ in group.curves):
        return b""
    first_step = min(max(steps[0] for steps, _ in group.curves), group.timesteps)
    grid_steps = np.unique(np.linspace(first_step, group.timesteps, N_POINTS).astype(int))
    curves = [
        np.interp(grid_steps, steps, compute_moving_average(returns))
        for steps, returns in group.curves
    ]
    quartiles = np.quantile(curves, [0.25, 0.5, 0.75], axis=0).T
    description = {"variant": group.variant, "runs": [run.path.name for run in group.runs]}
    events = [
        tensorboard.encode_quartile_layout_event(),
        tensorboard.encode_text_event("median_of", description),
    ]
    for step, values in zip(grid_steps.tolist(), quartiles.tolist(), strict=True):
        scalars = dict(zip(tensorboard.QUARTILE_TAGS, values, strict=True))
        events.append(tensorboard.encode_scalars_event(step, scalars))
    return b"".join(events)


def _replace_events(directory: Path, events: bytes) -> None:
    """Empty the old event files and add one, because a running TensorBoard polls a deleted file."""
    directory.mkdir(exist_ok=True)
    for path in tensorboard.list_event_files(directory):
        os.truncate(path, 0)
    new_path = tensorboard.get_next_event_path(directory)
    new_path.write_bytes(tensorboard.encode_start_events(0) + events)
