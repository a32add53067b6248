"""The `SummaryWriter` that custom callbacks get."""

import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from torch.utils.tensorboard import SummaryWriter

from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.training.worker import train_run
from tests.helpers import SMALL_SETTINGS, create_config, train_in_process
from tests.interruption import train_until

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class WriterCallback(BaseCallback):
    """Uses the methods of `SummaryWriter` that need its real file writers."""

    def _on_training_start(self):
        (output,) = self.logger.output_formats
        assert isinstance(output, TensorBoardOutputFormat)
        assert type(output.writer) is SummaryWriter
        self.writer = output.writer

    def _on_step(self):
        if self.num_timesteps == 1:
            self.writer.add_graph(self.model.policy.mlp_extractor, self.locals["obs_tensor"])
        return True

    def _on_rollout_end(self):
        rollout_count = self.num_timesteps // 64  # The x axis need not be the environment step.
        self.writer.add_scalars("state", {"a": 1.0, "b": 2.0}, rollout_count)
        self.writer.add_scalar("eval/mean_reward", 7.0, self.num_timesteps)

    def _on_training_end(self):
        self.writer.close()


@pytest.mark.parametrize("checkpoint_step", [None, 0, 128], ids=["complete", "restart", "resume"])
def test_tensorboard_shows_each_point_once(tmp_path, checkpoint_step):
    config = create_config(
        "ppo",
        n_timesteps=256,
        callback=f"{__name__}.WriterCallback",
        final_eval_episodes=2,
        **SMALL_SETTINGS,
    )
    (run,) = create_runs(tmp_path, [config])
    if checkpoint_step is not None:
        train_until(run, checkpoint_step, crash_step=192)
    assert train_run(run.path) is None

    tensorboard = EventMultiplexer(tensor_size_guidance={"scalars": 0})
    tensorboard.AddRunsFromDirectory(str(run.path)).Reload()

    def get_steps(directory, tag):
        return [event.step for event in tensorboard.Tensors(directory, tag)]

    assert get_steps("callback_events/state_a", "state") == [1, 2, 3, 4]
    assert get_steps("callback_events/state_b", "state") == [1, 2, 3, 4]
    assert tensorboard.Graph("callback_events").node
    assert get_steps(".", "callback/eval/mean_reward") == [64, 128, 192, 256]
    assert get_steps(".", "train/loss") == [64, 128, 192, 256]


def test_unused_event_directory_is_removed(tmp_path):
    callback = "examples.rightmost_callback.Rightmost"
    run = train_in_process(tmp_path, "ppo", n_timesteps=64, callback=callback, **SMALL_SETTINGS)
    assert [path for path in run.path.iterdir() if path.is_dir()] == []
