"""Training one run. Local workers and cluster workers use the same code."""

import errno
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.caller_context import Definitions, ProcessState
from mountaincar_ppo.envs.import_utils import require_registered
from mountaincar_ppo.envs.subproc_env import EnvWorkerCrashedError, EnvWorkerPool
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import format_error
from mountaincar_ppo.processes import call_in_subprocess
from mountaincar_ppo.runs.code_version import compute_trainer_checksums
from mountaincar_ppo.runs.protocols import Trainer, TrainerClass
from mountaincar_ppo.runs.recorder import KnownBaseline, RunRecorder
from mountaincar_ppo.runs.run import ERROR, FAILURE, FailureKind, Run
from mountaincar_ppo.runs.version_recorder import VersionRecorder
from mountaincar_ppo.training.pool import Job
from wrappers import EpisodeReplay
lazy from mountaincar_ppo.inhouse.trainer import InhouseTrainer, load_kernels
lazy from mountaincar_ppo.sb3.custom_callbacks import CustomCallbackList
lazy from mountaincar_ppo.sb3.trainer import SB3Trainer

RESOURCE_ERRORS = (errno.ENOMEM, errno.EFBIG, errno.ENOSPC, errno.EDQUOT)

# A worker keeps the trainer that it has imported, even if the files are edited afterwards.
_get_imported_trainer_checksums = cache(compute_trainer_checksums)


class RunPayload(NamedTuple):
    """What a worker needs from the calling process, in addition to the run directory."""

    definitions: Definitions = Definitions()
    callback_objects: bytes = b""  # pickled by the caller, and never stored
    wrappers_modify_env: bool = False
    log_animation: bool = False


class TrainingJob(Job):
    """A job that finishes one run. It can be stopped at any time, because every write is atomic.

    :param run: The run.
    :param payload: What it needs from the calling process.
    :param n_cores: The number of cores that it may use.
    :param known_baselines: The baselines that it may reuse. The list is read when the job starts.
    """

    def __init__(
        self,
        run: Run,
        payload: RunPayload,
        n_cores: int = 1,
        known_baselines: Sequence[KnownBaseline] = (),
    ) -> None:
        train = partial(train_run, run.path.absolute(), payload, n_cores, known_baselines)
        super().__init__(partial(run_in_worker, train, run.config, ProcessState.capture()))
        self.run = run
        self.payload = payload
        self.needs_clean_worker = has_custom_code(run.config)
        self.imports_torch = not run.config.algorithm.is_inhouse
        self.uses_env_workers = count_env_processes(run.config, n_cores) > 1


def has_custom_code(config: RunConfig) -> bool:
    """Return whether a run imports a custom environment, wrapper, callback or class."""
    return Task.from_config(config).is_custom or bool(config.class_specs)


def count_env_processes(config: RunConfig, n_cores: int) -> int:
    """Return the number of processes that step the environments of a run."""
    if config.vec_env == "subproc":
        return min(config.settings.n_envs, max(2, n_cores))
    # A callback may access the sub-environments directly.
    uses_spare_cores = Task.from_config(config).uses_spare_cores and not config.settings.callback
    return n_cores if config.vec_env is None and uses_spare_cores else 1


def run_in_worker[Result](
    function: Callable[[], Result], config: RunConfig | None, state: ProcessState, _: Connection
) -> Result:
    """Call `function` with the caller's `state`, in a subprocess if it runs the user's code.

    The trainer of `config` is loaded first, so that later runs need not import it again.
    """
    state.apply()
    # Torch would import its GPU compiler, which reports leaks when a forked subprocess exits.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    if config:
        load_trainer_class(config)
    if config and not has_custom_code(config):
        return function()
    return call_in_subprocess(function)


def train_run(
    path: Path,
    payload: RunPayload | None = None,
    n_cores: int = 1,
    known_baselines: Sequence[KnownBaseline] = (),
) -> str | None:
    """Finish the run in `path`. If it fails, return the cause and keep its checkpoint."""
    run = Run(path)
    try:
        with run.lock():
            if not run.finished:
                for name in (ERROR, FAILURE):
                    (path / name).unlink(missing_ok=True)
                _train_and_record(run, payload or RunPayload(), n_cores, known_baselines)
    except Exception as error:
        return format_error(error)
    return None


def load_trainer_class(config: RunConfig) -> TrainerClass:
    """Import the trainer of `config`. An in-house run never loads torch, nor an SB3 run Numba."""
    _get_imported_trainer_checksums(config.algorithm.is_inhouse)
    if config.algorithm.is_inhouse:
        load_kernels()
        return InhouseTrainer
    import torch._dynamo  # noqa: F401  # The first optimizer would import it, in every subprocess.

    return SB3Trainer


def _train_and_record(
    run: Run, payload: RunPayload, n_cores: int, known_baselines: Sequence[KnownBaseline]
) -> None:
    config = run.config
    try:
        # Import it first, so that the thread limit covers its BLAS.
        create_trainer = load_trainer_class(config)
        if config.settings.callback:
            create_trainer = partial(_create_trainer_with_callbacks, run, payload.callback_objects)
        checksums = _get_imported_trainer_checksums(config.algorithm.is_inhouse)
        with (
            threadpool_limits(1),  # Concurrent runs do not compete, and sums are deterministic.
            warnings.catch_warnings(),
            # These fork before the user's code is imported.
            EnvWorkerPool(
                count_env_processes(config, n_cores),
                partial(_register_env, config.env, payload.definitions),
                finalize=has_custom_code(config) and parent_process() is not None,
            ) as workers,
            VersionRecorder(
                run, checksums, payload.definitions, payload.wrappers_modify_env
            ) as versions,
        ):
            # NumPy's warnings on NaN only precede the error that names the cause.
            warnings.filterwarnings("ignore", "(invalid value|overflow) encountered")
            versions.import_custom_code()
            recorder = RunRecorder(run, workers, versions, known_baselines, payload.log_animation)
            recorder.record(create_trainer)
    except Exception as error:
        run.fail(_classify_error(error), traceback.format_exc())
        raise


def _create_trainer_with_callbacks(
    run: Run, callback_objects: bytes, config: RunConfig, envs: list[EpisodeReplay]
) -> Trainer:
    return SB3Trainer(
        config, envs, CustomCallbackList(config.settings.callback, run.path, callback_objects)
    )


def _register_env(env_id: str, definitions: Definitions) -> None:
    definitions.load()
    require_registered(env_id)


def _classify_error(error: Exception) -> FailureKind:
    is_resource_error = isinstance(error, OSError) and error.errno in RESOURCE_ERRORS
    if is_resource_error or isinstance(error, MemoryError | EnvWorkerCrashedError):
        return "infrastructure"
    return "divergence" if isinstance(error, FloatingPointError) else "exception"
