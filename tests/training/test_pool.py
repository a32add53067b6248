"""The reuse of local workers."""

import os
from collections import deque
from contextlib import closing

from mountaincar_ppo.training.pool import Job, LocalPool


def get_process_id(pipe):
    return os.getpid()


def test_fork_pool_reuses_spawned_worker(monkeypatch):
    """Otherwise, torch would be imported for the check of a model, and again for its training."""
    monkeypatch.setattr("mountaincar_ppo.training.pool._cached_workers", deque())
    results = []
    for start_method in ("spawn", "fork"):
        monkeypatch.setattr(LocalPool, "_select_start_method", lambda *_, name=start_method: name)
        with closing(LocalPool(1)) as pool:
            pool.run([Job(get_process_id)], lambda _, result: results.append(result))
    assert results[0] == results[1]
    assert results[0].result not in (None, os.getpid())
