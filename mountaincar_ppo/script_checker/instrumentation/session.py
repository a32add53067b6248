"""The state of one run inside the script's subprocess, and its connection to the runner."""

import gc
import mmap
import os
import re
import runpy
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import gymnasium
import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from mountaincar_ppo.envs.policy_evaluation import Episode
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.script_checker.instrumentation import sandbox
from mountaincar_ppo.script_checker.instrumentation.rng import ActionProbabilityHook, SeedHook
from mountaincar_ppo.script_checker.probe_envs import ProbeRunConfig, RealEnvSpec
from mountaincar_ppo.script_checker.trace import CompatibilityOptions, Trace
from mountaincar_ppo.training.pool import JobResult

HEARTBEAT_INTERVAL_SECONDS = 0.25
SUPPORTED_ENVS = "Only environments from `gym.make`, stepped in the main process, are supported"
# Implementations of Welford's algorithm often name the sum of squares S.
STATISTIC_NAME = re.compile(r"S|(?i:(.*_)?(mean|mu|var|variance|std|sigma|m2|sum|sq|sumsq)_?)")
_LIBRARY_PATHS = tuple(
    f"{path}{os.sep}" for path in (Path(__file__).parent, *gymnasium.__path__, *torch.__path__)
)


class RunSpec(NamedTuple):
    script: Path
    arguments: tuple[str, ...]
    options: CompatibilityOptions
    config: ProbeRunConfig


class Heartbeat(NamedTuple):
    n_steps: int
    episode: Episode | None = None  # a training episode that has just ended


class Session:
    """Records the trace of one run, and stops the script at the limits of `config`."""

    def __init__(self, spec: RunSpec, pipe: Connection) -> None:
        self.is_notebook = spec.script.suffix == ".ipynb"
        self.options = options = spec.options
        self.config = config = spec.config
        self.trace = Trace()
        self.probabilities = ActionProbabilityHook()
        self.seeds = SeedHook(config.seed, options.replace_seeds, self.probabilities.record_weights)
        self.raw_actions: list[float] = []  # all components, if `config.record_updates`
        self.scaled_actions: list[float] = []  # the same, with the bounds scaled to ±1
        self.normalizers = NormalizerSnapshot()
        self.env_thread: threading.Thread | None = None
        self.is_exiting = False
        self._last_update_step = 0
        self._pipe = pipe
        self._pid = os.getpid()
        self._has_worker_stepped = mmap.mmap(-1, 1)  # a flag shared with forked children
        self._next_heartbeat_time = 0.0
        register_optimizer_step_post_hook(self._on_optimizer_step)
        if not isinstance(config.probe, RealEnvSpec):
            self._patch_backward()

    def on_env_step(self) -> None:
        """Exit if the run is complete. Otherwise send a heartbeat."""
        if os.getpid() != self._pid:  # Exiting a worker would block the script that awaits it.
            self._has_worker_stepped[0] = True
            return
        trace, config = self.trace, self.config
        is_at_limit = trace.n_steps >= config.max_steps or trace.n_updates == config.max_updates
        step = trace.impulse_step
        has_trained_on_impulse = step is not None and max(trace.losses, default=-1) >= step
        if is_at_limit or has_trained_on_impulse:
            self.exit_process()
        self.send_heartbeat()

    def send_heartbeat(self) -> None:
        current_time = time.monotonic()
        if current_time >= self._next_heartbeat_time:
            self._next_heartbeat_time = current_time + HEARTBEAT_INTERVAL_SECONDS
            self._send_message(Heartbeat(self.trace.n_steps))

    def send_episode(self, episode: Episode) -> None:
        self._send_message(Heartbeat(self.trace.n_steps, episode))

    def exit_process(self, is_script_done: bool = False) -> NoReturn:
        """Send the trace and call `os._exit`, since the script could catch an exception."""
        self.is_exiting = True
        self.trace.exited_normally = is_script_done
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        sandbox.kill_children()
        self._send_message(JobResult(self.trace))
        os._exit(0)

    def _patch_backward(self) -> None:
        original_backward = torch.autograd.backward

        def backward(loss: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(loss, torch.Tensor):
                total = self.trace.losses.get(self.trace.n_steps, 0.0)
                self.trace.losses[self.trace.n_steps] = total + loss.detach().sum().item()
            original_backward(loss, *args, **kwargs)

        vars(torch.autograd)["backward"] = backward

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.trace.optimizer_maximizes |= bool(optimizer.defaults.get("maximize"))
        if self._last_update_step != self.trace.n_steps:
            self._last_update_step = self.trace.n_steps
            self.trace.n_updates += 1
        if not self.trace.episodes and os.getpid() == self._pid:
            self._reject_unobserved_training()
        if self.trace.env_ids:  # Without `gym.make`, no amount of training can be checked.
            self.send_heartbeat()

    def _reject_unobserved_training(self) -> None:
        """Exit with an error if the script trains on environments that have no hook."""
        if self._has_worker_stepped[0]:
            reason = "it steps its environments in worker processes"
        elif not self.trace.env_ids and (env_class := _find_env_class()):
            reason = f"it instantiates {env_class.__name__} without `gym.make`"
        else:
            return
        self.trace.error = f"cannot be checked: {reason}. {SUPPORTED_ENVS}"
        self.exit_process()

    def _send_message(self, message: Heartbeat | JobResult) -> None:
        if os.getpid() == self._pid:  # The script's forked children must not write to the pipe.
            self._pipe.send(message)


class NormalizerSnapshot:
    """Undoes the effect of a final observation on the script's running statistics.

    Otherwise that observation would change every later action, even if the critic ignores it.
    Statistics are found by name, so a check must verify the result with a negative control.
    """

    def __init__(self) -> None:
        self._saved: list[tuple[dict[str, Any], str, Array, Array]] = []

    def save_statistics(self, size: int) -> None:
        """Copy the statistics with `size` elements, unless a copy is waiting to be restored."""
        if not self._saved:
            for namespace, name in self._find_statistics(size):
                self._saved.append((namespace, name, namespace[name], namespace[name].copy()))

    def has_statistics(self, size: int) -> bool:
        return bool(self._find_statistics(size))

    def restore_statistics(self) -> None:
        """Restore both values and bindings, since the script may mutate or rebind an array."""
        for namespace, name, array, values in self._saved:
            array[...] = values
            namespace[name] = array
        self._saved = []

    def _find_statistics(self, size: int) -> list[tuple[dict[str, Any], str]]:
        return [
            (namespace, name)
            for namespace in self._namespaces
            for name in _list_statistic_names(namespace)
            if namespace[name].size == size
        ]

    @cached_property
    def _namespaces(self) -> list[dict[str, Any]]:
        """The `__dict__` of each object and module that holds a statistic."""
        namespaces = []
        for instance in gc.get_objects():
            with suppress(AttributeError, TypeError):
                namespace = object.__getattribute__(instance, "__dict__")
                if _list_statistic_names(namespace):
                    namespaces.append(namespace)
        return namespaces


def _find_env_class() -> type | None:
    """Return the class of an unwrapped environment that the script has instantiated."""
    for cls in map(type, gc.get_objects()):
        if issubclass(cls, gymnasium.Env) and not issubclass(cls, gymnasium.Wrapper):
            return cls
    return None


def _list_statistic_names(namespace: dict[str, Any]) -> list[str]:
    array_names = [name for name, value in namespace.items() if type(value) is np.ndarray]
    return [name for name in array_names if STATISTIC_NAME.fullmatch(name)]


def get_call_stack() -> tuple[str, ...]:
    """Return the script's frames as `file:line`, innermost first, without `_LIBRARY_PATHS`."""
    locations = []
    for frame, line_number in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(runpy) or frame.f_code.co_name == "run_notebook":
            break
        filename = frame.f_code.co_filename
        if ".ipynb, cell " in filename:
            locations.append(f"{filename}, line {line_number}")
        elif not filename.startswith(_LIBRARY_PATHS):
            locations.append(f"{filename.rpartition(os.sep)[-1]}:{line_number}")
    return tuple(locations)
