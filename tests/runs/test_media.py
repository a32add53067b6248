import io
import os
from unittest.mock import Mock

import numpy as np
import pytest
from gymnasium.envs.classic_control import Continuous_MountainCarEnv
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from mountaincar_ppo.envs.mountain_car import (
    ARTICLE_TASK,
    GOAL_POSITION,
    VELOCITY_SIGN_POLICY,
    get_task_metadata,
)
from mountaincar_ppo.envs.policy_evaluation import evaluate_policy
from mountaincar_ppo.runs import animation, heatmaps
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.media import MAX_MEDIA_STEPS, MediaLogger, TrajectoryRecorder
from mountaincar_ppo.runs.tensorboard import create_histogram_summary
from mountaincar_ppo.training.worker import RunPayload, train_run
from tests.helpers import SMALL_SETTINGS, assert_same_result, create_config

PERIODIC_TAGS = (
    "policy/action_heatmap",
    "policy/value_heatmap",
    "rollout/actions",
    "rollout/advantages",
)


def train_with_animation(directory, algo="inhouse", **options):
    defaults = SMALL_SETTINGS | {"n_timesteps": 256, "eval_freq": 128}
    config = create_config(algo, final_eval_episodes=1, **defaults | options)
    (run,) = create_runs(directory, [config])
    assert train_run(run.path, RunPayload(log_animation=True)) is None
    return run.path


def read_summaries(directory):
    """Return the summary values of a run, by tag and step."""
    summaries = {}
    (path,) = directory.glob("events.*")
    for event in LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            summaries.setdefault(value.tag, {})[event.step] = value
    return summaries


@pytest.mark.parametrize("algo", ["inhouse", "ppo"])
def test_media_follow_evaluations_without_changing_training(tmp_path, monkeypatch, algo):
    directory = train_with_animation(tmp_path, algo)
    summaries = read_summaries(directory)
    for tag in PERIODIC_TAGS:
        assert list(summaries[tag]) == [128, 256], tag
    assert list(summaries["policy/episode"]) == [256]
    assert "media_error" not in summaries
    for tag in ("rollout/actions", "rollout/advantages"):
        histogram = summaries[tag][128].histo
        assert histogram.num == SMALL_SETTINGS["n_steps"]
        assert histogram.sum_squares > 0  # SB3 fills its buffer with zeros after an update.

    for name in ("log_histograms", "log_heatmaps", "log_animation"):
        monkeypatch.setattr(MediaLogger, name, Mock())
    assert_same_result(directory, train_with_animation(tmp_path, algo))


def test_rendering_failure_does_not_fail_run(tmp_path, monkeypatch):
    monkeypatch.setattr(Continuous_MountainCarEnv, "render", Mock(side_effect=OSError("no SDL")))
    summaries = read_summaries(train_with_animation(tmp_path))
    assert "policy/episode" not in summaries
    assert b"no SDL" in summaries["media_error"][0].tensor.string_val[0]


def test_custom_task_is_not_rendered(tmp_path):
    wrapper = "gymnasium.wrappers.FlattenObservation"
    summaries = read_summaries(train_with_animation(tmp_path, env_wrapper=wrapper))
    assert "rollout/actions" in summaries
    assert not [tag for tag in summaries if tag.startswith(("policy/", "media_error"))]


@pytest.mark.parametrize("eval_freq", [1, 7, 3333, 3334, 10_000])
def test_media_interval_is_bounded_multiple_of_eval_freq(eval_freq):
    interval = MediaLogger(create_config(eval_freq=eval_freq), Mock()).interval
    assert interval % eval_freq == 0
    assert 100_000 / interval <= MAX_MEDIA_STEPS
    assert interval == eval_freq or 100_000 / (interval - eval_freq) > MAX_MEDIA_STEPS


def test_policy_without_critic_gets_only_action_heatmap():
    logger = Mock()
    MediaLogger(create_config(), logger).log_heatmaps(1, TrajectoryRecorder(VELOCITY_SIGN_POLICY))
    ((_, summary),) = (call.args for call in logger.log_summary.call_args_list)
    assert summary.value[0].tag == "policy/action_heatmap"
    logger.log_event.assert_not_called()

    # The action is +1 (red) at a positive velocity, and -1 (blue) at a negative one.
    image = Image.open(io.BytesIO(summary.value[0].image.encoded_image_string)).convert("RGB")
    x = heatmaps.LEFT + heatmaps.WIDTH - 2
    assert image.getpixel((x, heatmaps.TOP + 1)) == (180, 4, 38)
    assert image.getpixel((x, heatmaps.TOP + heatmaps.HEIGHT - 2)) == (59, 76, 192)


def test_heatmap_draws_trajectory_at_its_coordinates():
    grid = get_task_metadata(ARTICLE_TASK).state_grid
    trajectory = np.array([[-0.75, 0.035]])  # a quarter of each axis from the top left
    values = np.zeros(heatmaps.RESOLUTION**2)
    png = heatmaps.draw_heatmap(values, (0, 0), trajectory, grid, heatmaps.VALUE_STYLE)
    image = Image.open(io.BytesIO(png)).convert("RGB")
    x, y = heatmaps.LEFT + heatmaps.WIDTH // 4, heatmaps.TOP + heatmaps.HEIGHT // 4
    assert image.getpixel((x, y)) == (255, 255, 255)
    assert image.getpixel((x + 6, y)) == (68, 1, 84)


def test_trajectory_includes_terminal_observation():
    recorder = TrajectoryRecorder(VELOCITY_SIGN_POLICY)
    result = evaluate_policy(recorder, ARTICLE_TASK, episodes=1)
    positions = recorder.get_trajectory()[:, 0]
    assert len(positions) == result.length + 1
    assert positions[-2] < GOAL_POSITION <= positions[-1]


def test_histogram_counts_samples():
    histogram = create_histogram_summary("tag", np.array([[0, 0], [1.5, 30]])).value[0].histo
    assert (histogram.min, histogram.max, histogram.sum) == (0, 30, 31.5)
    assert list(histogram.bucket_limit) == list(range(1, 31))
    assert list(histogram.bucket) == [2, 1, *[0] * 27, 1]


def test_animation_renders_off_screen_and_restores_variables(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "nonexistent")
    expected_variables = dict(os.environ)
    gif = Image.open(io.BytesIO(animation.record_animation(VELOCITY_SIGN_POLICY, ARTICLE_TASK)))
    assert animation.MAX_FRAMES // 2 < gif.n_frames <= animation.MAX_FRAMES
    assert gif.size == (300, 200)
    assert dict(os.environ) == expected_variables
