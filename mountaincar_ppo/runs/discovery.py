"""Creation and discovery of run directories under a log directory."""

import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.yaml_io import dump_yaml
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.runs.file_utils import iter_numbered_paths, to_safe_filename, wrap_read_errors
from mountaincar_ppo.runs.logger import EPISODES
from mountaincar_ppo.runs.migrations import to_document
from mountaincar_ppo.runs.provenance import get_provenance
from mountaincar_ppo.runs.run import CONFIG, SUMMARY, Run
from mountaincar_ppo.runs.script_runs import SCRIPT, ScriptRun, ScriptRunConfig

StrPath = str | os.PathLike[str]
LATEST = "latest.json"
ZOO_ARGUMENTS = "args.yml"
SEARCH, TRIALS, WINNER, VERDICT = "search.json", "trials", "winner.yml", "verdict.json"
MAX_NAME_BYTES = 120
STAGING_PREFIX = ".staging-"


def create_runs(
    log_directory: Path,
    configs: Sequence[RunConfig],
    files: Mapping[str, bytes] | None = None,
) -> list[Run]:
    """Create a directory with a config.yml for each run, and mark these runs as the latest.

    :param log_directory: The root directory, which is created if necessary.
    :param configs: One config for each run.
    :param files: Additional files for every run, by file name.
    :return: The runs, in the order of `configs`.
    :raises InputError: If `log_directory` is not writable.
    """
    provenance = get_provenance()
    requested = []
    for config in configs:
        algo_name = to_safe_filename(re.split("[.:]", config.algo_name)[-1])
        name = f"{algo_name}_seed{config.seed}"
        path = Path(to_safe_filename(config.env), format_variant_directory(config), name)
        document = dump_yaml(provenance | to_document(config))
        requested.append((path, {CONFIG: document.encode(), **(files or {})}))
    with wrap_write_errors(log_directory):
        runs = [Run(path) for path in _create_directories(log_directory, requested)]
        mark_latest(log_directory, runs)
    return runs


def create_script_runs(log_directory: Path, configs: Sequence[ScriptRunConfig]) -> list[ScriptRun]:
    """Create a directory for each run of a script, such as `ppo_script_seed0` for `ppo.py`."""
    requested = []
    for config in configs:
        stem = to_safe_filename(Path(config.script).stem).replace(".", "_")
        name = f"{stem}_script_seed{config.seed}"
        path = Path(to_safe_filename(config.env), to_safe_filename(config.preset), name)
        requested.append((path, {SCRIPT: config.to_bytes()}))
    with wrap_write_errors(log_directory):
        return [ScriptRun(path) for path in _create_directories(log_directory, requested)]


@contextmanager
def wrap_write_errors(log_directory: Path) -> Iterator[None]:
    """Create `log_directory`, and convert an `OSError` in the context to an `InputError`."""
    try:
        log_directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to the log directory {log_directory}: {error.strerror}"
        ) from None


def _create_directories(
    log_directory: Path, requested: Iterable[tuple[Path, dict[str, bytes]]]
) -> list[Path]:
    """Create each requested directory with its files, and return the resulting paths.

    Each is staged and then renamed, so none exists without its files, and concurrent commands never
    get the same path.
    """
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=log_directory) as staging:
        staged = []
        for index, (path, files) in enumerate(requested):
            directory = Path(staging, str(index))
            directory.mkdir()
            for name, content in files.items():
                (directory / name).write_bytes(content)
            staged.append((directory, log_directory / path))
        return [_rename_to_unique_path(*pair) for pair in staged]


def mark_latest(log_directory: Path, runs: Sequence[Run]) -> None:
    """Write the paths of `runs` to latest.json atomically."""
    names = [run.path.relative_to(log_directory).as_posix() for run in runs]
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=log_directory) as staging:
        Path(staging, LATEST).write_text(json.dumps(names), encoding="utf-8")
        Path(staging, LATEST).replace(log_directory / LATEST)


def format_variant_directory(config: RunConfig) -> str:
    """Return the directory name of a variant, truncated with a checksum if it is too long.

    For example, `default gamma:0.9 net_arch:[32,32]` becomes `default+gamma=0.9+net_arch=32_32`.
    """
    overrides = []
    for override in config.overrides:
        key, _, value = override.partition(":")
        safe_value = re.sub(r"[^A-Za-z0-9.+-]+", "_", value).strip("_.")
        overrides.append(f"{key}={safe_value}")
    name = "+".join([to_safe_filename(config.preset), *overrides])
    if overrides and len(name.encode()) > MAX_NAME_BYTES:
        prefix = name.encode()[: MAX_NAME_BYTES - 9].decode(errors="ignore")
        return f"{prefix}+{zlib.crc32(name.encode()):08x}"
    return name


def _rename_to_unique_path(staged: Path, path: Path) -> Path:
    """Rename `staged` to the first unused path of `path`, `path_2`, and so on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    candidates = iter_numbered_paths(path)
    while True:
        target = next(candidates)
        try:
            return staged.rename(target)
        except OSError:
            if not target.exists():
                raise


def find_runs(directory: Path) -> list[Run]:
    """Find every run at or below a directory, whether finished or not.

    :param directory: The directory to search.
    :return: Each run once, even if symbolic links lead to it.
    :raises InputError: If `directory` is not a directory, or contains no run.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    if not (runs := list_runs(directory)):
        raise InputError(f"no runs under {directory}")
    return runs


def list_runs(directory: Path) -> list[Run]:
    """Return the runs at or below `directory`, if any.

    RL Zoo's directories also contain a config.yml, and are excluded by their args.yml.
    """
    return [
        Run(path)
        for path, files in _walk_directories(directory)
        if {CONFIG, SUMMARY, EPISODES} & files and not {SCRIPT, ZOO_ARGUMENTS} & files
    ]


def find_runs_and_scripts(directory: Path) -> tuple[list[Run], list[ScriptRun]]:
    """Return the runs and the script runs in `directory`. Raise `InputError` if it has neither."""
    scripts = [ScriptRun(path) for path, files in _walk_directories(directory) if SCRIPT in files]
    runs = list_runs(directory) if scripts else find_runs(directory)
    return runs, scripts


def list_unfinished_searches(directory: Path) -> list[Path]:
    """Return the directories of unfinished searches. A finished one in format 2 has no verdict."""
    return [
        path
        for path, files in _walk_directories(directory)
        if SEARCH in files and not {VERDICT, WINNER} & files
    ]


def _walk_directories(directory: Path) -> Iterator[tuple[Path, set[str]]]:
    """Yield each directory at or below `directory` once, with its file names.

    Symbolic links are followed last, so a run that is also reachable directly gets its direct path.
    """
    roots = [directory]
    visited = set()
    for root in roots:
        for parent, subdirectories, files in os.walk(root):
            if (real_path := os.path.realpath(parent)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            # Exclude a search's trials: selection biases the best trial's return upward.
            excluded_prefixes = (STAGING_PREFIX, TRIALS) if SEARCH in files else STAGING_PREFIX
            included = [name for name in subdirectories if not name.startswith(excluded_prefixes)]
            subdirectories[:] = sorted(included, key=_get_natural_sort_key)
            roots += filter(Path.is_symlink, (Path(parent, name) for name in subdirectories))
            yield Path(parent), set(files)


def get_latest_runs(log_directory: Path) -> list[Run]:
    """Return the runs of the latest training command."""
    path = log_directory / LATEST
    if not path.exists():
        raise InputError(
            f"nothing was trained in {log_directory} yet; train first, or pass a run directory"
        )
    with wrap_read_errors(path):
        return [Run(log_directory / name) for name in json.loads(path.read_bytes())]


def _get_natural_sort_key(name: str) -> tuple[str, int, str]:
    """Return a key that sorts seed2 before seed10."""
    return name.rstrip("0123456789"), len(name), name
