"""Run a script, with a new subprocess and sandbox directory for each run."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from mountaincar_ppo.envs.policy_evaluation import Episode
from mountaincar_ppo.script_checker.instrumentation import sandbox
from mountaincar_ppo.script_checker.instrumentation.main import OUTPUT_FILE, run_instrumented_script
from mountaincar_ppo.script_checker.instrumentation.session import (
    SUPPORTED_ENVS,
    Heartbeat,
    RunSpec,
)
from mountaincar_ppo.script_checker.probe_envs import ProbeRunConfig
from mountaincar_ppo.script_checker.trace import CompatibilityOptions, Trace
from mountaincar_ppo.training.pool import Job, JobResult, Pool

HEARTBEAT_TIMEOUT_SECONDS = 30.0  # no env.step() and no optimizer.step()
STEP_TIMEOUT_SECONDS = 300.0  # heartbeats arrive, but n_steps does not increase
RETAINED_OUTPUT_BYTES = 2**20
MAX_QUOTED_LINES, MAX_QUOTED_BYTES = 12, 2000


class ScriptError(Exception):
    """A run failed. The message continues a sentence whose subject is the script."""

    def __init__(self, message: str, trace: Trace | None = None) -> None:
        super().__init__(message)
        self.trace = trace or Trace()


class ScriptJob(Job):
    """One run of a script. It patches libraries, so its process cannot be reused."""

    needs_new_process = True

    def __init__(self, runner: ScriptRunner, config: ProbeRunConfig) -> None:
        # The name is hidden, so that the sandbox of a script in the temporary directory skips it.
        self.directory = tempfile.TemporaryDirectory(prefix=".script-", ignore_cleanup_errors=True)
        self._root = Path(self.directory.name)
        spec = RunSpec(runner.script, runner.arguments, runner.options, config)
        super().__init__(partial(run_instrumented_script, spec, self._root))
        self.output_path = self._root / OUTPUT_FILE
        self.on_episode: Callable[[int, Episode], None] = lambda step, episode: None
        self.n_steps = 0
        self._seconds_since_heartbeat = 0.0
        self._seconds_since_step = 0.0

    def handle_message(self, message: Heartbeat) -> None:
        self._seconds_since_heartbeat = 0.0
        if message.n_steps != self.n_steps:
            self._seconds_since_step = 0.0
        self.n_steps = message.n_steps
        if message.episode:
            self.on_episode(message.n_steps, message.episode)

    def get_cancel_reason(self, waited: float) -> str | None:
        self._truncate_output()
        self._seconds_since_heartbeat += waited
        self._seconds_since_step += waited
        heartbeat_timed_out = self._seconds_since_heartbeat > HEARTBEAT_TIMEOUT_SECONDS
        step_timed_out = self._seconds_since_step > STEP_TIMEOUT_SECONDS
        if not (heartbeat_timed_out or step_timed_out):
            return None
        seconds = self._seconds_since_step
        return f"timed out: no training step was observed for {seconds:.0f} s. {SUPPORTED_ENVS}"

    def collect_trace(self, job_result: JobResult) -> Trace:
        """Return the finished run's trace, with the end of its output appended to any error."""
        if job_result.exit_reason:
            sandbox.kill_orphans(self._root)
        self._truncate_output()
        error = job_result.cancel_reason or f"exited unexpectedly ({job_result.exit_reason})"
        trace: Trace = job_result.result or Trace(error=error)
        is_rejected = trace.error.startswith("cannot be checked")  # The output is irrelevant.
        if trace.error and not is_rejected and (output := self._format_output_tail()):
            trace.error += f". Its output ends with:\n{output}"
        return trace

    def _read_output_tail(self, n_bytes: int) -> bytes:
        with self.output_path.open("a+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - n_bytes))
            return file.read(n_bytes)

    def _truncate_output(self) -> None:
        """Limit the size of the output file. Output written during this call may be lost."""
        path = self.output_path
        if path.exists() and path.stat().st_size > 2 * RETAINED_OUTPUT_BYTES:
            tail = self._read_output_tail(RETAINED_OUTPUT_BYTES)
            path.write_bytes(b"[Earlier output was truncated.]\n" + tail)

    def _format_output_tail(self) -> str:
        text = self._read_output_tail(MAX_QUOTED_BYTES).decode(errors="replace")
        text = text.replace(str(self._root.resolve() / sandbox.COPY_TREE), "")
        return "\n".join(f"  {line}" for line in text.strip().splitlines()[-MAX_QUOTED_LINES:])


class ScriptRunner:
    """Runs a script in subprocesses, and caches the traces.

    :param script: Path of a Python file or a notebook.
    :param arguments: The script's command-line arguments.
    :param pool: The process pool that executes the runs.
    :param on_steps: Called periodically with the total step count of all runs.
    """

    def __init__(
        self,
        script: Path,
        arguments: Sequence[str],
        pool: Pool[Any],
        on_steps: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.script = script.resolve()
        self.arguments = tuple(arguments)
        self.options = CompatibilityOptions()
        self._pool = pool
        self._on_steps = on_steps
        self._n_finished_steps = 0
        self._cache: dict[ProbeRunConfig, Trace] = {}

    def update_options(self, **overrides: Any) -> None:
        """Override fields of `options`, which invalidates the cached traces."""
        self.options = self.options._replace(**overrides)
        self._cache.clear()

    def get_traces(self, *configs: ProbeRunConfig) -> list[Trace]:
        """Return the trace of each config, running the script for those that are not cached.

        :raises ScriptError: If a run fails.
        """
        missing = [config for config in dict.fromkeys(configs) if config not in self._cache]
        self._cache.update(zip(missing, self.run_uncached(*missing), strict=True))
        return [self._cache[config] for config in configs]

    def run_uncached(self, *configs: ProbeRunConfig) -> list[Trace]:
        """Run the script once for each config, as `get_traces` does, but bypass the cache."""
        traces: dict[ScriptJob, Trace] = {}

        def store_trace(job: ScriptJob, trace: Trace) -> None:
            if trace.error:
                raise ScriptError(trace.error, trace)
            traces[job] = trace

        jobs = [ScriptJob(self, config) for config in configs]
        self.run_jobs(jobs, store_trace)
        return [traces[job] for job in jobs]

    def run_jobs(
        self, jobs: Sequence[ScriptJob], on_end: Callable[[ScriptJob, Trace], None]
    ) -> None:
        """Run `jobs`, and delete the directory of each after `on_end` has received its trace."""

        def finish_job(job: ScriptJob, job_result: JobResult) -> None:
            with job.directory:
                trace = job.collect_trace(job_result)
                self._n_finished_steps += trace.n_steps
                on_end(job, trace)

        def report_steps(running_jobs: list[ScriptJob]) -> None:
            self._on_steps(self._n_finished_steps + sum(job.n_steps for job in running_jobs))

        with ExitStack() as stack:
            for job in jobs:
                stack.enter_context(job.directory)
            self._pool.run(jobs, finish_job, report_steps)
