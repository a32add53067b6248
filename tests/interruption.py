"""In-process interruption of a run at a given step."""

from unittest.mock import patch

from mountaincar_ppo.runs import recorder
from mountaincar_ppo.training.worker import train_run


def train_until(run, checkpoint_step, crash_step, **options):
    """Checkpoint up to `checkpoint_step`, and keep logging until a crash at `crash_step`."""
    original_on_update_end = recorder.RunRecorder.on_update_end

    def on_update_end(self, step, metrics):
        self._next_checkpoint_time = 0 if step <= checkpoint_step else float("inf")
        original_on_update_end(self, step, metrics)
        if step >= crash_step:
            raise RuntimeError("interrupted")

    with patch.object(recorder.RunRecorder, "on_update_end", on_update_end):
        assert train_run(run.path, **options) == "RuntimeError: interrupted"
