"""Custom metrics: the values of the `info_keywords` in the `info` of an episode's last step."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mountaincar_ppo.errors import InputError
from wrappers import TOTALS
from wrappers.types import Env, StepResult, Wrapper

RESERVED_NAMES = (
    "step",
    "shaped_return",
    "raw_return",
    "length",
    "success",
    "success_rate",
    "score",
)


def wrap_info_metrics(env: Env, keywords: Sequence[str]) -> Env:
    """Wrap `env` so that the totals of each episode include the values of `keywords`."""
    return _RecordInfoMetrics(env, keywords) if keywords else env


def get_column_names(keywords: Sequence[str]) -> dict[str, str]:
    """Return a unique log column for each keyword.

    >>> get_column_names(["cost", "length", "info_length"])
    {'cost': 'cost', 'length': 'info_info_length', 'info_length': 'info_length'}
    """
    names = {}
    for keyword in keywords:
        name = keyword
        while name in RESERVED_NAMES or (name != keyword and name in keywords):
            name = f"info_{name}"
        names[keyword] = name
    return names


def to_finite_number(value: object) -> float | None:
    """Return `value` as a float, or None if it is not a finite scalar."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, int | float) and math.isfinite(value):
        return float(value)
    return None


class _RecordInfoMetrics(Wrapper):
    """Adds the metrics to the episode's totals. It is outermost, as a wrapper may supply one."""

    def __init__(self, env: Env, keywords: Sequence[str]) -> None:
        super().__init__(env)
        self._keywords = keywords

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            metrics = {keyword: _get_metric(info, keyword) for keyword in self._keywords}
            info[TOTALS] = info[TOTALS] | {"info": metrics}
        return observation, reward, terminated, truncated, info


def _get_metric(info: Mapping[str, Any], keyword: str) -> float:
    if keyword not in info:
        available_keys = ", ".join(repr(key) for key in info if key != TOTALS) or "no keys"
        hint = '. Write several as "info_keywords:[a,b]"' if "," in keyword else ""
        raise InputError(
            f"info_keywords: {keyword!r} is not in the `info` of an episode's last step,"
            f" which has {available_keys:.300}{hint}"
        )
    number = to_finite_number(info[keyword])
    if number is None:
        raise InputError(
            f"info_keywords: {keyword!r} must be a finite number, got {reprlib.repr(info[keyword])}"
        )
    return number
