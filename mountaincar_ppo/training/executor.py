"""Execution of runs on a local or Dask pool, with progress events."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError, TrainingError
from mountaincar_ppo.reports.variant_names import format_run_name
from mountaincar_ppo.runs.code_version import capture_definitions
from mountaincar_ppo.runs.recorder import KnownBaseline
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.dask_pool import DaskPool
from mountaincar_ppo.training.pool import JobResult, LocalPool, Pool
from mountaincar_ppo.training.worker import RunPayload, TrainingJob


class Progress:
    """A receiver of progress events that ignores them. `LiveProgress` displays them."""

    def on_start(self, directory: Path, configs: Sequence[RunConfig]) -> None:
        """Handle the start of training. From now on, `directory` can be resumed."""

    def on_poll(self, runs: Sequence[Run]) -> None:
        """Handle a poll of the running runs, several times per second."""

    def report_status(self, line: str) -> None:
        """Handle a status line, such as the result of a run or trial."""


class RunResult(NamedTuple):
    """The result of training a run. `status` is "finished" or a `FailureKind`."""

    run: Run
    status: str
    cause: str = ""
    new_notes: Sequence[str] = ()

    def format_status(self, variants: Sequence[str]) -> str:
        name = format_run_name(self.run, variants)
        if self.status == "finished":
            return f"{name} done in {self.run.summary.train_seconds:.1f} s"
        return f"{name} failed: {self.cause}"


def require_finished(results: Sequence[RunResult]) -> None:
    """Raise `TrainingError` with the cause of each failed run."""
    failures = [
        f"{result.run.path}: {result.cause}" for result in results if result.status != "finished"
    ]
    if failures:
        raise TrainingError("\n".join(failures))


def check_jobs(jobs: int | None) -> None:
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be at least 1, got {jobs}")


@contextmanager
def open_pool(jobs: int | None, scheduler: str | None = None) -> Iterator[Pool[Any]]:
    """Open a Dask or local pool. Call it first, so that invalid arguments create no runs."""
    check_jobs(jobs)
    pool: Pool[Any] = DaskPool(scheduler) if scheduler else LocalPool(jobs)
    with closing(pool):
        yield pool


@dataclass
class Executor:
    """Trains runs on a pool, and reports their progress."""

    pool: Pool[Any]
    env_checker: EnvChecker
    progress: Progress
    callback_objects: bytes = b""  # pickled by the caller, and never stored
    on_idle: Callable[[], None] | None = None  # called once, while the first runs train
    animated_runs: Collection[Run] = ()  # These log an episode of their final policy.
    # One for each task. A worker that read another run would record it as its environment's data.
    _known_baselines: list[KnownBaseline] = field(default_factory=list)

    def execute(self, runs: Sequence[Run], report_each: bool = True) -> list[RunResult]:
        """Train the unfinished runs.

        :param runs: The runs. Finished ones and duplicates are skipped.
        :param report_each: Report every result to `progress`. Otherwise, only failures.
        :return: The result of each trained run, in the order of `runs`.
        """
        unfinished = [run for run in dict.fromkeys(runs) if not run.finished]
        # Instances of a custom environment may share a file or a server, even across processes.
        is_custom = any(Task.from_config(run.config).is_custom for run in unfinished)
        sequential = is_custom and not self.pool.has_explicit_size
        jobs = [self._create_job(run, 1 if sequential else len(unfinished)) for run in unfinished]
        previous_notes = {job.run: job.run.read_notes() for job in jobs}
        for job in jobs:
            _add_version_change_note(job.run)
        variants = list({run.config.variant for run in unfinished})
        results: dict[Run, RunResult] = {}

        def on_end(job: TrainingJob, job_result: JobResult) -> None:
            result = results[job.run] = _create_run_result(
                job.run, job_result, previous_notes[job.run]
            )
            self._cache_baseline(job.run)
            if report_each:
                self.progress.report_status(
                    f"[{len(results)}/{len(jobs)}] {result.format_status(variants)}"
                )
            elif result.status != "finished":
                self.progress.report_status(result.format_status(variants))

        self.pool.run(jobs, on_end, self._on_wait, sequential)
        return [results[job.run] for job in jobs]

    def _create_job(self, run: Run, n_jobs: int) -> TrainingJob:
        properties = self.env_checker.check(Task.from_config(run.config))
        definitions = capture_definitions(run.config)
        payload = RunPayload(
            definitions,
            self.callback_objects,
            properties.wrappers_modify_env,
            run in self.animated_runs,
        )
        return TrainingJob(run, payload, self.pool.get_cores_per_job(n_jobs), self._known_baselines)

    def _cache_baseline(self, run: Run) -> None:
        if run.finished and (baseline := run.stored_baseline):
            task, checksums = run.evaluation_task, run.code_version.environment
            if all(known.task != task for known in self._known_baselines):
                known = KnownBaseline(task, run.n_eval_episodes, checksums, baseline)
                self._known_baselines.append(known)

    def _on_wait(self, jobs: list[TrainingJob]) -> None:
        self.progress.on_poll([job.run for job in jobs])
        if self.on_idle and not any(job.uses_env_workers for job in jobs):
            self.on_idle()
            self.on_idle = None


def _add_version_change_note(run: Run) -> None:
    if changes := run.format_version_changes():
        run.add_note(f"Resumed with other versions, so the result may not be exact: {changes}.")


def _create_run_result(run: Run, job_result: JobResult, previous_notes: list[str]) -> RunResult:
    if job_result.exit_reason:
        cause = f"its worker process died ({job_result.exit_reason})"
        run.fail("infrastructure", f"{cause}\n")
        return RunResult(run, "infrastructure", cause)
    if job_result.cancel_reason:
        return RunResult(run, "infrastructure", job_result.cancel_reason)
    if job_result.result is None:
        new_notes = [note for note in run.read_notes() if note not in previous_notes]
        return RunResult(run, "finished", new_notes=new_notes)
    return RunResult(run, run.failure_kind or "exception", job_result.result)
