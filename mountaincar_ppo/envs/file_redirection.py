"""Keeping the wrappers of an evaluation instance from overwriting the files of training.

A wrapper such as `Monitor` truncates its file in every instance. Python has no standard way to
redirect that without modifying the real file, so `open` is replaced while such wrappers run.
Training never runs under this replacement. Nor does the environment inside the wrappers, which may
exchange files with a simulator.
"""

import builtins
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mountaincar_ppo.envs.import_utils import require_registered
from wrappers.types import Env, ResetResult, StepResult, Wrapper

Opener = Callable[..., Any]
ORIGINAL_OPEN: Opener = io.open


class RedirectFileWrites(Wrapper):
    """Applies wrappers to `env`, and redirects their writes to a temporary directory.

    :param env: The environment, whose own writes are not redirected.
    :param wrap: Applies the wrappers, given `env` and the temporary directory.
    """

    def __init__(self, env: Env, wrap: Callable[[Env, Path], Env]) -> None:
        self._redirector = _Redirector()
        inner_env = _WithOpener(env, ORIGINAL_OPEN)
        env = _call_with_opener(self._redirector.open, wrap, inner_env, self._redirector.path)
        super().__init__(_WithOpener(env, self._redirector.open))

    def close(self) -> None:
        """Close the environment, and delete the redirected files."""
        with self._redirector.directory:
            self.env.close()


def import_env_for_evaluation(env_id: str) -> None:
    """Register an environment, without truncating an existing log that its module opens."""
    redirector = _Redirector()

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        truncates = "w" in mode and isinstance(file, str | os.PathLike) and Path(file).exists()
        return (redirector.open if truncates else ORIGINAL_OPEN)(file, mode, *args, **kwargs)

    with redirector.directory:
        _call_with_opener(open_file, require_registered, env_id)


class _Redirector:
    """A substitute for `open` that sends writes, and later reads, to a temporary directory."""

    def __init__(self) -> None:
        self.directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.path = Path(self.directory.name).resolve()
        self._targets: dict[Path, Path] = {}

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            path = Path(file).resolve()
            if mode.strip("rbt") and path not in self._targets:
                self._add_target(path, mode)
            file = self._targets.get(path, file)
        return ORIGINAL_OPEN(file, mode, *args, **kwargs)

    def _add_target(self, path: Path, mode: str) -> None:
        is_device = path.exists() and not path.is_file()
        if is_device or path.is_relative_to(self.path):
            return
        target = self.path / f".redirected-{len(self._targets)}"
        if "r" in mode:
            _call_with_opener(ORIGINAL_OPEN, shutil.copyfile, path, target)
        self._targets[path] = target


class _WithOpener(Wrapper):
    """Replaces `open` with `opener` during each call to `env`."""

    def __init__(self, env: Env, opener: Opener) -> None:
        super().__init__(env)
        self._opener = opener

    def reset(self, **kwargs: Any) -> ResetResult:
        result: ResetResult = _call_with_opener(self._opener, self.env.reset, **kwargs)
        return result

    def step(self, action: Any) -> StepResult:
        result: StepResult = _call_with_opener(self._opener, self.env.step, action)
        return result

    def close(self) -> None:
        _call_with_opener(self._opener, self.env.close)


def _call_with_opener(
    opener: Opener, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` with `open` replaced by `opener`."""
    previous_openers = builtins.open, io.open
    builtins.open = io.open = opener
    try:
        return function(*args, **kwargs)
    finally:
        builtins.open, io.open = previous_openers
