"""A GIF with one panel per policy, in which all policies run the same episode in real time."""

import io
import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mountaincar_ppo.envs.mountain_car import get_task_metadata
from mountaincar_ppo.envs.policy_evaluation import run_episodes
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.evaluation.output_files import write_files
from mountaincar_ppo.evaluation.policy_loader import EvaluationTarget
from mountaincar_ppo.evaluation.rendering import configure_offscreen_rendering, open_rendering_env
from mountaincar_ppo.evaluation.trace import RecordSteps

MAX_PANELS = 12
MAX_COLUMNS = 4
MAX_FRAMES = 150  # A longer episode skips steps.
LAST_FRAME_MS = 800
# In pixels.
SINGLE_PANEL_WIDTH, PANEL_WIDTH, PANEL_GAP, CAPTION_HEIGHT, MARGIN = 600, 300, 16, 44, 8
TEXT_COLOR, GAUGE_COLOR, POSITIVE_COLOR, NEGATIVE_COLOR = "#1d2329", "#d9dee3", "#b40426", "#3b4cc0"


class _Animation(NamedTuple):
    frames: list[Image.Image]
    seconds_per_step: float


def write_gif(
    path: Path, targets: Sequence[EvaluationTarget], seed: int, deterministic: bool
) -> str:
    """Record one episode of each policy, and write them side by side.

    :param path: The GIF file.
    :param targets: The policies. Of more than `MAX_PANELS`, an evenly spaced subset is shown.
    :param seed: The seed of the episode.
    :param deterministic: Whether to use deterministic actions.
    :return: A message that names the file.
    :raises InputError: If rendering fails.
    """
    configure_offscreen_rendering()
    selected = _select_evenly_spaced(targets)
    width = SINGLE_PANEL_WIDTH if len(selected) == 1 else PANEL_WIDTH
    max_length = max(_measure_episode_length(target, seed, deterministic) for target in selected)
    stride = math.ceil(max_length / MAX_FRAMES)
    is_single_run = len({target.run for target in selected}) == 1
    animations = []
    for target in selected:
        title = f"step {target.step:,}" if is_single_run and target.step else target.label
        animations.append(_record_episode(target, title, seed, deterministic, stride, width))

    frames = list(_combine_panels(animations))
    # GIF durations are multiples of 10 ms, and browsers slow down frames shorter than 20 ms.
    frame_ms = max(20, round(1000 * stride * animations[0].seconds_per_step, -1))
    durations = [frame_ms] * (len(frames) - 1) + [LAST_FRAME_MS]
    buffer = io.BytesIO()
    frames[0].save(
        buffer,
        "GIF",
        save_all=True,
        append_images=frames[1:],
        duration=durations,
        loop=0,
        optimize=False,
    )
    write_files({path: buffer.getvalue()})
    if len(selected) < len(targets):
        return f"Wrote {path}, with {len(selected)} of the {len(targets)} policies, evenly spaced."
    return f"Wrote {path}."


def _select_evenly_spaced(targets: Sequence[EvaluationTarget]) -> list[EvaluationTarget]:
    indices = np.linspace(0, len(targets) - 1, min(len(targets), MAX_PANELS))
    return [targets[round(index)] for index in indices]


def _measure_episode_length(target: EvaluationTarget, seed: int, deterministic: bool) -> int:
    with target.task.make() as env:
        (episode,) = run_episodes(target.create_policy(seed), [env], seed, deterministic)
    return episode.length


def _record_episode(
    target: EvaluationTarget, title: str, seed: int, deterministic: bool, stride: int, width: int
) -> _Animation:
    """Render every `stride`-th step of one episode, and its final state."""
    images_by_step: dict[int, Image.Image] = {}
    with open_rendering_env(target.task, "rgb_array") as env:
        recorder = RecordSteps(env)

        def render_image() -> None:
            pixels = env.render()
            if pixels is None:
                raise InputError(f"{target.task.env} could not be rendered: render() returned None")
            image = Image.fromarray(np.asarray(pixels)).convert("RGB")
            size = width, round(image.height * width / image.width)
            images_by_step[len(recorder.steps)] = image.resize(size, Image.Resampling.BOX)

        def on_step(_observations: object) -> None:
            if len(recorder.steps) % stride == 0:
                render_image()

        (episode,) = run_episodes(
            target.create_policy(seed), [recorder], seed, deterministic, on_step
        )
        render_image()
        seconds_per_step = 1 / env.metadata.get("render_fps", 30)

    task_metadata = get_task_metadata(target.task)
    caption = _draw_caption(title, f"episode return {episode.shaped_return:.1f}", width)
    frames = []
    for step, image in images_by_step.items():
        frame = _add_caption(image, caption)
        if task_metadata:
            is_final_state = step == len(recorder.steps)
            action = 0.0 if is_final_state else float(recorder.steps[step].action[0])
            _draw_gauge(frame, task_metadata.action_name, action)
        frames.append(frame)
    return _Animation(frames, seconds_per_step)


def _add_caption(image: Image.Image, caption: Image.Image) -> Image.Image:
    frame = Image.new("RGB", (image.width, image.height + CAPTION_HEIGHT), "white")
    frame.paste(image, (0, CAPTION_HEIGHT))
    frame.paste(caption)
    return frame


def _draw_caption(title: str, subtitle: str, width: int) -> Image.Image:
    """Draw two lines of text. `title` is truncated on the left, as run names differ at the end."""
    font = _load_font()
    title = title[-width:]
    while font.getlength(title) > width - 2 * MARGIN:
        title = "…" + title[2:]
    caption = Image.new("RGB", (width, CAPTION_HEIGHT), "white")
    ImageDraw.Draw(caption).text((MARGIN, 4), f"{title}\n{subtitle}", TEXT_COLOR, font, spacing=6)
    return caption


def _draw_gauge(frame: Image.Image, name: str, action: float) -> None:
    """Draw a bar for an `action` in [−1, 1], in the colors of the report's policy heatmaps."""
    half_width, top, bottom = 40, 26, 36
    center = frame.width - MARGIN - half_width
    draw = ImageDraw.Draw(frame)
    draw.text((center - half_width - MARGIN, bottom), name, TEXT_COLOR, _load_font(), anchor="rs")
    draw.rectangle((center - half_width, top, center + half_width, bottom), GAUGE_COLOR)
    left, right = sorted([center, center + half_width * action])
    draw.rectangle((left, top, right, bottom), POSITIVE_COLOR if action > 0 else NEGATIVE_COLOR)


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 13)


def _combine_panels(animations: Sequence[_Animation]) -> Iterator[Image.Image]:
    """Yield the frames of a grid of `animations`. A shorter one stays on its last frame."""
    n_rows = math.ceil(len(animations) / MAX_COLUMNS)
    n_columns = math.ceil(len(animations) / n_rows)
    width = animations[0].frames[0].width + PANEL_GAP
    height = max(animation.frames[0].height for animation in animations)
    canvas = Image.new("RGB", (n_columns * width - PANEL_GAP, n_rows * height), "white")
    for frame_index in range(max(len(animation.frames) for animation in animations)):
        for panel_index, animation in enumerate(animations):
            if frame_index < len(animation.frames):
                row, column = divmod(panel_index, n_columns)
                canvas.paste(animation.frames[frame_index], (column * width, row * height))
        yield canvas.quantize(64, Image.Quantize.FASTOCTREE)
