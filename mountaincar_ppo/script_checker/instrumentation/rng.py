"""Hooks on the random number generators: seed them, and record discrete action probabilities."""

import os
import random
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np
import torch

SEED_STRIDE = 1_000_003  # so that a script's `seed + rank` never reaches the next run's seeds
MAX_TRACKED_GENERATORS = 8  # the newest ones; reading each state costs time


class SeedHook:
    """Offsets the script's seeds by `seed`, so that runs differ. Seed 0 leaves them unchanged."""

    def __init__(self, seed: int, replace_seeds: bool, on_choice: Callable[[Any], None]) -> None:
        self._offset = SEED_STRIDE * seed
        self._replace_seeds = replace_seeds
        self._default_seeds = count(SEED_STRIDE // 2)
        self._generators: deque[np.random.Generator] = deque(maxlen=MAX_TRACKED_GENERATORS)
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(self._offset % 2**32)
        for module, name in ((random, "seed"), (np.random, "seed"), (torch, "manual_seed")):
            setattr(module, name, self._wrap_seed_function(getattr(module, name)))
        self._patch_default_rng(on_choice)
        if replace_seeds:
            self._patch_entropy_sources()

    def map_seed(self, seed: Any = None) -> Any:
        """Return `seed` plus the offset. For None, return a different seed on each call."""
        if seed is None or self._replace_seeds:
            seed = next(self._default_seeds)
        if not isinstance(seed, Integral):
            return seed
        return (int(seed) + self._offset) % 2**32

    def get_rng_state(self) -> object:
        """Return a hashable value that changes whenever the script draws a random number."""
        _, key, position, *_ = np.random.get_state()
        numpy_state = np.asarray(key).tobytes(), position
        generator_states = repr([generator.bit_generator.state for generator in self._generators])
        torch_state = torch.get_rng_state().numpy().tobytes()
        return numpy_state, generator_states, torch_state, random.getstate()

    def _wrap_seed_function(self, function: Callable[[Any], Any]) -> Callable[..., Any]:
        return lambda seed=None: function(self.map_seed(seed))

    def _patch_default_rng(self, on_choice: Callable[[Any], None]) -> None:
        create_seeded_generator = self._wrap_seed_function(np.random.default_rng)

        class Generator(np.random.Generator):
            def choice(self, *args: Any, **kwargs: Any) -> Any:
                on_choice(args[3] if len(args) > 3 else kwargs.get("p"))
                return super().choice(*args, **kwargs)

        def create_generator(seed: Any = None) -> np.random.Generator:
            generator = Generator(create_seeded_generator(seed).bit_generator)
            self._generators.append(generator)
            return generator

        np.random.default_rng = create_generator

    def _patch_entropy_sources(self) -> None:
        """Seed the less common sources, which is done only for a nondeterministic script."""
        next_seed = self.map_seed

        class RandomState(np.random.RandomState):
            def __init__(self, seed: Any = None) -> None:
                super().__init__(next_seed())

        class Random(random.Random):
            def seed(self, *_: Any, **__: Any) -> None:
                super().seed(next_seed())

        class Generator(torch.Generator):
            def manual_seed(self, seed: int) -> torch.Generator:
                return super().manual_seed(next_seed())

        vars(os)["urandom"] = vars(random)["_urandom"] = Random().randbytes
        vars(np.random)["RandomState"] = RandomState
        vars(random)["Random"] = Random
        vars(torch)["Generator"] = Generator
        vars(torch)["seed"] = lambda: torch.manual_seed(0).initial_seed()


class ActionProbabilityHook:
    """Records the probabilities from which a script samples discrete actions.

    A small change to a policy rarely changes the sampled action, but always changes these.
    """

    def __init__(self) -> None:
        self._rows: list[list[float]] = []  # one per environment that is about to step
        self._is_stale = False
        self._patch_sampler(torch, "multinomial", position=0, keyword="input")
        self._patch_sampler(torch.Tensor, "multinomial", position=0, keyword="self")
        self._patch_sampler(np.random, "choice", position=3, keyword="p")
        self._patch_sampler(random, "choices", position=1, keyword="weights")

    def record_weights(self, weights: Any) -> None:
        if weights is None:
            return
        rows = weights.tolist() if hasattr(weights, "tolist") else list(weights)
        if self._is_stale:
            self._rows = []
            self._is_stale = False
        self._rows += rows if isinstance(rows[0], list) else [rows]

    def drop_rows(self, env_indices: Sequence[int]) -> None:
        """Discard the weights of sub-environments that will ignore their actions."""
        self._rows = [row for index, row in enumerate(self._rows) if index not in env_indices]

    def pop_probabilities(self, action: int, n_actions: int) -> list[float] | None:
        """Return the distribution from which `action` was sampled, or None if not observed."""
        self._is_stale = True
        if not self._rows:
            return None
        row = self._rows.pop(0)
        if len(row) != n_actions or not row[action]:
            return None
        total = sum(row)
        return [float(weight / total) for weight in row]

    def _patch_sampler(self, owner: Any, name: str, position: int, keyword: str) -> None:
        original_sampler: Callable[..., Any] = getattr(owner, name)

        def record_and_sample(*args: Any, **kwargs: Any) -> Any:
            self.record_weights(args[position] if len(args) > position else kwargs.get(keyword))
            return original_sampler(*args, **kwargs)

        setattr(owner, name, record_and_sample)
