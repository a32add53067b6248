"""A pool without processes, for tests whose subject is not the isolation of a run."""

from contextlib import contextmanager
from unittest.mock import patch

from mountaincar_ppo.training import custom_code_checks, executor
from mountaincar_ppo.training.pool import JobResult, LocalPool


class InProcessPool(LocalPool):
    """Calls each job's function directly. A process takes seconds to load and unload torch."""

    def run(self, jobs, on_end, on_wait=None, sequential=False):
        for job in jobs:
            function, *_ = job.work.args  # The arguments of `run_in_worker`.
            on_end(job, JobResult(function()))

    def get_cores_per_job(self, n_jobs):
        return 1


@contextmanager
def use_in_process_pool():
    with (
        patch.object(executor, "LocalPool", InProcessPool),
        patch.object(custom_code_checks, "LocalPool", InProcessPool),
    ):
        yield
