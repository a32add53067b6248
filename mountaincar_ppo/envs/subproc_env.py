"""Sub-environments that run in worker processes, for `--vec-env subproc`.

The policy stays in the calling process and computes one batch of actions per step, so the results
equal those of a single process. Each process steps several sub-environments per message:
docs/performance.md compares that with SB3's and Gymnasium's one process per sub-environment.
"""

import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from threadpoolctl import threadpool_limits

from mountaincar_ppo import processes
from mountaincar_ppo.errors import InputError, TrainingError, format_error
from mountaincar_ppo.numerics.arrays import Array
from wrappers import TOTALS
from wrappers.types import Env, ResetResult, StepResult

BUSY_WAIT_SECONDS = 0.002  # Waking a blocked process can take longer than a step.
_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))  # Windows lacks the first.

type EnvFactory = Callable[[], Env]
type Command = Callable[[dict[int, Env], int, Any], Any]  # (a worker's envs, env id, argument)


class EnvWorkerCrashedError(TrainingError):
    """A process that held sub-environments crashed or was killed."""


class EnvWorkerPool:
    """Splits environments between the calling process and worker processes.

    :param n_processes: The number of processes, the calling one included.
    :param initializer: Called once in each worker, to register the environment.
    :param start_method: "fork" or "spawn".
    :param finalize: As for `WorkerProcess`.
    """

    def __init__(
        self,
        n_processes: int = 1,
        initializer: Callable[[], object] = tuple,
        start_method: str = processes.CLEAN_START_METHOD,
        finalize: bool = False,
    ) -> None:
        self.n_processes = n_processes
        self._env_ids = count()
        self._exit_timeout = processes.EXIT_TIMEOUT if finalize else 0.0
        serve = partial(_serve, initializer)
        self._workers = [
            _SubprocEnvWorker(processes.WorkerProcess(serve, start_method, False, finalize))
            for _ in range(n_processes - 1)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        children = [worker.child for worker in self._workers]
        if not error_type:
            for child in children:
                with suppress(OSError):
                    child.pipe.send(None)
            for child in children:
                child.process.join(self._exit_timeout)
        processes.stop_workers(children)

    @contextmanager
    def open_envs(
        self, env_fns: Sequence[EnvFactory], full_info: bool = False
    ) -> Iterator[list[Env]]:
        """Create one environment per factory. The first shard stays in the calling process.

        :param env_fns: Picklable functions that each return an environment.
        :param full_info: Whether to transfer all of `info`, and not only what the trainers read.
        """
        n_shards = min(self.n_processes, len(env_fns))
        local_shard, *remote_shards = np.array_split(range(len(env_fns)), n_shards)
        shards = {
            worker: {next(self._env_ids): env_fns[index] for index in shard}
            for worker, shard in zip(self._workers, remote_shards, strict=False)
        }
        with ExitStack() as stack:
            try:
                for worker, shard in shards.items():
                    worker.send(_open_env, shard)
                    stack.callback(worker.close_envs, list(shard))
                envs = [stack.enter_context(env_fns[index]()) for index in local_shard]
                for worker, shard in shards.items():
                    for env_id in shard:
                        worker.recv(env_id)
                        envs.append(RemoteEnv(worker, env_id, envs[0], full_info))
                yield envs
            except SystemExit:
                # The close timeout is short, so all processes close their shards concurrently.
                for worker in self._workers:
                    worker.child.process.terminate()
                raise


class _RemoteError(NamedTuple):
    """An exception as text, because its class may not be picklable."""

    is_input_error: bool
    message: str
    traceback: str


class _SubprocEnvWorker:
    """The calling process's end of one worker. `send` does not wait for the results."""

    def __init__(self, child: processes.WorkerProcess) -> None:
        self.child = child
        self._results: dict[int, Any] = {}
        self._n_pending = 0

    def send(self, command: Command, arguments: Mapping[int, Any]) -> None:
        """Have the worker call `command` for each env id in `arguments`."""
        self._n_pending += 1
        with suppress(OSError):  # `recv` reports a worker that has exited.
            self.child.pipe.send((command, arguments))

    def recv(self, env_id: int) -> Any:
        """Return the result of the last command for one environment."""
        while env_id not in self._results:
            self._results |= self._read_message()
        return self._results.pop(env_id)

    def close_envs(self, env_ids: Sequence[int]) -> None:
        """Close these environments, and discard all pending results and errors."""
        self.send(_close_env, dict.fromkeys(env_ids))
        while self._n_pending:
            with suppress(InputError, TrainingError):
                self._read_message()
        self._results.clear()

    def _read_message(self) -> dict[int, Any]:
        try:
            _busy_wait(self.child.pipe)
            message = self.child.receive(processes.POLL_INTERVAL)
        except EOFError, OSError:
            self._n_pending = 0
            reason = self.child.get_exit_reason()
            raise EnvWorkerCrashedError(f"an environment subprocess died ({reason})") from None
        if message is None:
            return {}
        self._n_pending -= 1
        if isinstance(message, _RemoteError):
            error_class = InputError if message.is_input_error else TrainingError
            error = error_class(message.message)
            error.add_note(message.traceback)
            raise error
        return dict(message)


class _Autoreset(NamedTuple):
    """A reset that the worker made as soon as the episode ended."""

    previous_rng: np.random.Generator
    observation: Array


class RemoteEnv(gym.Env[Any, Any]):
    """A proxy for an environment in a worker process."""

    def __init__(
        self, worker: _SubprocEnvWorker, env_id: int, template: Env, full_info: bool
    ) -> None:
        self.worker = worker
        self.env_id = env_id
        self.full_info = full_info
        self.observation_space = template.observation_space
        self.action_space = template.action_space
        self.render_mode = template.render_mode
        self.metadata = template.metadata
        self.has_pending_command = False
        self._autoreset: _Autoreset | None = None

    def step(self, action: Any) -> StepResult:
        """Step the environment, or fetch the step that `AsyncStepDispatcher` has started."""
        result = self._call(_step, (np.asarray(action).tolist(), self.full_info))
        values, reward, terminated, truncated, info, self._autoreset = result
        return np.array(values, self.observation_space.dtype), reward, terminated, truncated, info

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        """Reset the environment, unless the worker already has."""
        autoreset, self._autoreset = self._autoreset, None
        if autoreset and seed is None and options is None:
            return autoreset.observation, {}
        return self._call(_reset, {"seed": seed, "options": options}), {}

    def render(self) -> Any:
        """Render in the worker, and return the frame."""
        return self._call_method("render")

    @property
    def np_random(self) -> Any:
        """A copy of the environment's generator."""
        if self._autoreset:
            return self._autoreset.previous_rng
        return self.get_wrapper_attr("np_random")

    @np_random.setter
    def np_random(self, value: Any) -> None:
        self._call(_set_rng_state, value)

    def get_wrapper_attr(self, name: str) -> Any:
        """Return a copy of an attribute or, for a method, a function that calls it remotely."""
        is_method, value = self._call(_get_attribute, name)
        return partial(self._call_method, name) if is_method else value

    def has_wrapper_attr(self, name: str) -> bool:
        """Return whether the environment or a wrapper has the attribute."""
        return bool(self._call_method("has_wrapper_attr", name))

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute of the environment or of a wrapper."""
        return bool(self._call_method("set_wrapper_attr", name, value, force=force))

    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(_call_method, (name, args, kwargs))

    def _call(self, command: Command, argument: Any) -> Any:
        if not self.has_pending_command:
            self.worker.send(command, {self.env_id: argument})
        self.has_pending_command = False
        return self.worker.recv(self.env_id)


class AsyncStepDispatcher:
    """Starts a step of the remote environments among `envs`, so that they run concurrently.

    The caller then steps or resets each environment as usual, with the same arguments.
    """

    def __init__(self, envs: Sequence[Env]) -> None:
        self._remote_envs = {
            index: env.unwrapped
            for index, env in enumerate(envs)
            if isinstance(env.unwrapped, RemoteEnv)
        }
        self.has_remote_envs = bool(self._remote_envs)

    def step_async(self, actions: Array, indices: Iterable[int] | None = None) -> None:
        """Start a step of the environments at `indices`.

        Without `indices`, step all of them and reset each whose episode ends, as a trainer does.
        """
        if self.has_remote_envs:
            command = _step_and_reset if indices is None else _step
            self._dispatch(
                command,
                self._remote_envs if indices is None else indices,
                lambda index: (actions[index].tolist(), self._remote_envs[index].full_info),
            )

    def reset_async(self, first_seed: int) -> None:
        """Start a reset of each environment, with `first_seed` plus its index."""
        self._dispatch(_reset, self._remote_envs, lambda index: {"seed": first_seed + index})

    def _dispatch(
        self, command: Command, indices: Iterable[int], get_argument: Callable[[int], Any]
    ) -> None:
        requests: dict[_SubprocEnvWorker, dict[int, Any]] = {}
        for index in self._remote_envs.keys() & indices:
            env = self._remote_envs[index]
            env.has_pending_command = True
            requests.setdefault(env.worker, {})[env.env_id] = get_argument(index)
        for worker, arguments in requests.items():
            worker.send(command, arguments)


def _busy_wait(pipe: Connection) -> None:
    deadline = time.perf_counter() + BUSY_WAIT_SECONDS
    while time.perf_counter() < deadline and not pipe.poll():
        _yield_core()


# The rest runs in the workers. Lists pickle several times as fast as small arrays.


def _serve(initializer: Callable[[], object], pipe: Connection) -> None:
    threadpool_limits(1)
    initializer()
    envs: dict[int, Env] = {}
    try:
        while request := pipe.recv():
            command, arguments = request
            try:
                pipe.send({key: command(envs, key, value) for key, value in arguments.items()})
            except Exception as error:
                is_input_error = isinstance(error, InputError)
                pipe.send(_RemoteError(is_input_error, format_error(error), traceback.format_exc()))
            _busy_wait(pipe)
    finally:
        for env in envs.values():
            env.close()


def _open_env(envs: dict[int, Env], env_id: int, env_fn: EnvFactory) -> None:
    envs[env_id] = env_fn()


def _close_env(envs: dict[int, Env], env_id: int, _: None) -> None:
    if env_id in envs:  # Its constructor may have failed.
        envs.pop(env_id).close()


def _step(envs: dict[int, Env], env_id: int, argument: tuple[Any, bool]) -> list[Any]:
    env = envs[env_id]
    action, full_info = argument
    action = np.array(action, env.action_space.dtype)[()]  # For `Discrete`, a hashable scalar.
    observation, reward, terminated, truncated, info = env.step(action)
    if not full_info:
        info = {key: info[key] for key in (TOTALS, "is_success") if key in info}
    return [observation.tolist(), float(reward), bool(terminated), bool(truncated), info, None]


def _step_and_reset(envs: dict[int, Env], env_id: int, argument: Any) -> list[Any]:
    observation, reward, terminated, truncated, info, autoreset = _step(envs, env_id, argument)
    if terminated or truncated:
        previous_rng = deepcopy(envs[env_id].np_random)
        autoreset = _Autoreset(previous_rng, _reset(envs, env_id, {}))
    return [observation, reward, terminated, truncated, info, autoreset]


def _reset(envs: dict[int, Env], env_id: int, kwargs: dict[str, Any]) -> Any:
    return envs[env_id].reset(**kwargs)[0]


def _get_attribute(envs: dict[int, Env], env_id: int, name: str) -> tuple[bool, Any]:
    value = envs[env_id].get_wrapper_attr(name)
    return (True, None) if callable(value) else (False, value)


def _call_method(envs: dict[int, Env], env_id: int, call: tuple[str, Any, Any]) -> Any:
    name, args, kwargs = call
    return envs[env_id].get_wrapper_attr(name)(*args, **kwargs)


def _set_rng_state(envs: dict[int, Env], env_id: int, rng: np.random.Generator) -> None:
    """Set the state in place, because the environment may hold a second reference."""
    target = np.random.default_rng(envs[env_id].np_random)
    target.bit_generator.state = np.random.default_rng(rng).bit_generator.state
