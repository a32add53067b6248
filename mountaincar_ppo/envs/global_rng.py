"""Reproducible episodes for environments that use `random`, `np.random` or system entropy."""

import random
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from wrappers.types import Env, ResetResult, StepResult, Wrapper


class IsolateGlobalRng(Wrapper):
    """Gives an environment its own state of `random` and `np.random`, seeded for each episode.

    Instances then affect neither each other nor SB3, and an episode can be replayed. The initial
    state is fixed, so the constructor draws the same values in every instance.

    :param env_fn: Creates the environment.
    """

    # Swapping `random`'s state is slow, and the trainers do not use it. It is therefore swapped
    # only when a different instance runs, or by `release_global_rng`.
    _active_env: ClassVar[IsolateGlobalRng | None] = None
    _caller_state: ClassVar[Any] = None

    def __init__(self, env_fn: Callable[[], Env]) -> None:
        self._episode_seed = (0, 0)  # the last seed, and the number of resets since
        self._python_state: Any = random.getstate()
        self._numpy_generator = np.random.MT19937(0)
        try:
            self._call_isolated(self._seed_generators)
            super().__init__(self._call_isolated(env_fn))
        finally:
            self._activate_env(None)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        """Seed both global generators, and reset the environment."""
        if seed is None:
            last_seed, n_resets = self._episode_seed
            self._episode_seed = last_seed, n_resets + 1
        else:
            self._episode_seed = seed, 0
        self._call_isolated(self._seed_generators)
        return self._call_isolated(lambda: self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> StepResult:
        """Step the environment with its own generators."""
        return self._call_isolated(self.env.step, action)

    def close(self) -> None:
        """Restore the caller's `random` state, and close the environment."""
        self._activate_env(None)
        self.env.close()

    def _seed_generators(self) -> None:
        random.seed("{} {}".format(*self._episode_seed))
        np.random.seed(random.getrandbits(32))

    def _call_isolated[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        if IsolateGlobalRng._active_env is not self:
            self._activate_env(self)
        caller_generator = get_bit_generator()
        set_bit_generator(self._numpy_generator)
        try:
            return function(*args)
        finally:
            set_bit_generator(caller_generator)

    @staticmethod
    def _activate_env(env: IsolateGlobalRng | None) -> None:
        """Save the state of `random`, and load that of `env`, or the caller's for None."""
        if previous_env := IsolateGlobalRng._active_env:
            previous_env._python_state = random.getstate()
        else:
            IsolateGlobalRng._caller_state = random.getstate()
        random.setstate(env._python_state if env else IsolateGlobalRng._caller_state)
        IsolateGlobalRng._active_env = env


def release_global_rng() -> None:
    """Restore the caller's `random` state. Call this before user code outside an environment."""
    if IsolateGlobalRng._active_env:
        IsolateGlobalRng._activate_env(None)


class SeededResets(Wrapper):
    """Seeds every reset, for an environment that would otherwise draw entropy from the system."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        """Reset the environment with `seed`, or with one drawn from its generator."""
        if seed is None:
            seed = int(self.np_random.integers(2**31))
        return self.env.reset(seed=seed, options=options)
