"""Rendering of episodes, in a window or off screen."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mountaincar_ppo.envs.policy_evaluation import Policy, run_episodes
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError, format_error
from wrappers.types import Env


def validate_render_mode(task: Task, render_mode: str) -> None:
    """Raise `InputError` unless `task` can be rendered in `render_mode` on this machine."""
    if render_mode == "human" and not (_has_display() or os.environ.get("SDL_VIDEODRIVER")):
        raise InputError("--render needs a display, and none is available; use --gif FILE")
    with task.make() as env:
        render_modes = list(env.metadata.get("render_modes", ()))
    # Gymnasium implements "human" with "rgb_array" where it is missing.
    if render_mode not in render_modes and "rgb_array" not in render_modes:
        raise InputError(
            f"{task.env} has no render mode {render_mode!r} (render_modes: {render_modes})."
            " --trace episode.csv plots an episode instead"
        )


def render_episodes(
    policy: Policy, task: Task, n_episodes: int, seed: int, deterministic: bool
) -> None:
    """Run `n_episodes` in a window. Episode i is reset with `seed + i`."""
    with open_rendering_env(task, "human") as env:
        for index in range(n_episodes):
            run_episodes(policy, [env], seed + index, deterministic)


def configure_offscreen_rendering() -> None:
    """Select the pygame and MuJoCo backends that need no display, unless others are set."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if not _has_display():
        os.environ.setdefault("MUJOCO_GL", "egl")


@contextmanager
def open_rendering_env(task: Task, render_mode: str) -> Iterator[Env]:
    """Yield an environment with `render_mode`, and convert its exceptions to `InputError`."""
    try:
        with task.make(render_mode) as env:
            yield env
    except InputError:
        raise
    except Exception as error:
        hint = "" if _has_display() else ". Without a display, OpenGL needs EGL or xvfb-run"
        raise InputError(
            f"{task.env} could not be rendered ({format_error(error):.200}){hint}"
        ) from error


def _has_display() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
