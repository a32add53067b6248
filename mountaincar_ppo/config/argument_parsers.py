"""Parsers that convert command-line arguments to the values that the Python API takes."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from mountaincar_ppo.config.run_config import MAX_RUNS, MAX_SEED
from mountaincar_ppo.config.yaml_io import parse_yaml
from mountaincar_ppo.errors import InputError


def parse_seeds(arguments: Iterable[str]) -> list[int]:
    """Parse the arguments of `--seed`: integers and inclusive ranges.

    >>> parse_seeds(["0", "3,4", "10-12"])
    [0, 3, 4, 10, 11, 12]
    """
    seeds: list[int] = []
    for token in " ".join(arguments).replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", token)
        seed_range = range(0)
        if match:
            first, last = match.groups(default=match[1])
            seed_range = range(int(first), int(last) + 1)
        if not seed_range:
            raise InputError(
                f"--seed should be an integer from 0 to {MAX_SEED:,} or a range such as 10-19,"
                f" got {token!r}"
            )
        if len(seeds) + len(seed_range) > MAX_RUNS:
            raise InputError(f"--seed {token} exceeds the limit of {MAX_RUNS:,} runs")
        seeds += seed_range
    return seeds


def parse_overrides(pairs: Iterable[str], flag: str = "--hyperparams") -> dict[str, Any]:
    """Parse the `key:value` arguments of `flag`. Each value is YAML.

    >>> parse_overrides(["learning_rate:3e-4", "net_arch:[32,32]"])
    {'learning_rate': 0.0003, 'net_arch': [32, 32]}
    """
    overrides = {}
    for key, text in _split_pairs(flag, pairs).items():
        try:
            overrides[key] = parse_yaml(text)
        except InputError as error:
            raise InputError(f"{flag} '{key}:{text}': {error}") from None
    return overrides


def parse_env_kwargs(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse the arguments of `--env-kwargs`. As in RL Zoo, `None` is accepted for `null`."""
    values = parse_overrides(pairs, "--env-kwargs")
    return {key: None if value == "None" else value for key, value in values.items()}


def _split_pairs(flag: str, pairs: Iterable[str]) -> dict[str, str]:
    """Split each `key:value` argument of `flag`, and leave the value unparsed."""
    raw_values = {}
    for pair in pairs:
        key, _, text = (part.strip() for part in pair.partition(":"))
        if not text:
            raise InputError(
                f"{flag} takes key:value, without spaces or in quotes, got {pair!r:.80}"
            )
        if key in raw_values:
            raise InputError(f"{flag}: duplicate key {key!r}")
        raw_values[key] = text
    return raw_values


# The parser of each flag, by its argparse `dest`.
PARSERS: dict[str, Callable[[list[str]], Any]] = {
    "seed": parse_seeds,
    "hyperparams": parse_overrides,
    "env_kwargs": parse_env_kwargs,
    "sweep": partial(_split_pairs, "--sweep"),
}
