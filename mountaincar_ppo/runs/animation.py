"""A small GIF of one episode, rendered off screen for TensorBoard."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np
from PIL import Image

from mountaincar_ppo.envs.policy_evaluation import EVALUATION_SEED, Policy, run_episodes
from mountaincar_ppo.envs.task import Task

MAX_FRAMES = 16  # Rendering them is most of the media's cost. A longer episode skips steps.
MAX_WIDTH = 300  # pixels
LAST_FRAME_MS = 800
MAX_FRAME_MS = 200  # A long episode plays faster than in real time.
# These draw with pygame. MuJoCo needs OpenGL, whose failures can abort the process.
PYGAME_ENTRY_POINTS = tuple(
    f"gymnasium.envs.{package}." for package in ("classic_control", "box2d", "toy_text")
)
OFFSCREEN_VARIABLES = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}


def can_animate(task: Task) -> bool:
    """Return whether `task` renders without running the user's code or OpenGL."""
    return not task.is_custom and str(task.spec.entry_point).startswith(PYGAME_ENTRY_POINTS)


def record_animation(policy: Policy, task: Task) -> bytes:
    """Render the first episode of the final evaluation.

    :param policy: The policy, which acts deterministically.
    :param task: A task for which `can_animate` is true.
    :return: The GIF, with at most `MAX_FRAMES` frames.
    """
    with task.make() as env:
        (episode,) = run_episodes(policy, [env], EVALUATION_SEED)
    stride = math.ceil(episode.length / (MAX_FRAMES - 1))
    frames = []
    steps = count()
    with _select_offscreen_drivers(), task.make("rgb_array") as env:

        def render_frame(_observations: object) -> None:
            step = next(steps)
            if step % stride == 0 or step == episode.length:
                image = Image.fromarray(np.asarray(env.render()))
                image = image.reduce(math.ceil(image.width / MAX_WIDTH))
                frames.append(image.convert("P", dither=Image.Dither.NONE))

        run_episodes(policy, [env], EVALUATION_SEED, on_observations=render_frame)
        frame_ms = min(MAX_FRAME_MS, 1000 * stride / env.metadata["render_fps"])
    buffer = io.BytesIO()
    frames[0].save(
        buffer,
        "GIF",
        save_all=True,
        append_images=frames[1:],
        duration=[frame_ms] * (len(frames) - 1) + [LAST_FRAME_MS],
        loop=0,
        optimize=False,
    )
    return buffer.getvalue()


@contextmanager
def _select_offscreen_drivers() -> Iterator[None]:
    """Keep pygame away from the display and the audio device, and then restore the variables."""
    previous = {name: os.environ[name] for name in OFFSCREEN_VARIABLES if name in os.environ}
    os.environ.update(OFFSCREEN_VARIABLES)
    try:
        yield
    finally:
        for name in OFFSCREEN_VARIABLES:
            del os.environ[name]
        os.environ.update(previous)
