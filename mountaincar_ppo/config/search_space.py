"""Search spaces: the values and range_keys of `--sweep` and `--optimize`."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
lazy import optuna

from mountaincar_ppo.config.run_config import MAX_RUNS, RunConfig
from mountaincar_ppo.config.settings import Settings, get_setting_keys
from mountaincar_ppo.config.yaml_io import parse_yaml
from mountaincar_ppo.errors import InputError


class Range(NamedTuple):
    """A search interval, written `low..high`, or `lin_low..high` for a linear schedule."""

    low: float
    high: float
    is_linear: bool = False

    def to_setting(self, value: float) -> float | str:
        """Convert a number in the range to the value of a setting."""
        return f"lin_{value}" if self.is_linear else value

    def suggest(self, trial: optuna.Trial, key: str) -> float:
        """Sample a value for the setting `key` from an Optuna trial.

        The scale is logarithmic if the range spans a factor of 10 or more. Floats are rounded to
        three significant digits, which keeps variant names short.
        """
        use_log_scale = self.low > 0 and self.high >= 10 * self.low
        if key in Settings.get_integer_keys():
            return trial.suggest_int(key, int(self.low), int(self.high), log=use_log_scale)
        if self._is_discount_factor(key):
            complement = trial.suggest_float(f"1 - {key}", 1 - self.high, 1 - self.low, log=True)
            value = round(1 - _round_to_three_digits(complement), 12)
        else:
            value = _round_to_three_digits(
                trial.suggest_float(key, self.low, self.high, log=use_log_scale)
            )
        return min(max(value, self.low), self.high)

    def to_optuna_params(self, key: str, setting: float | str) -> dict[str, float]:
        """Return the Optuna parameter for which `suggest` returns the value `setting`."""
        value = float(setting.removeprefix("lin_")) if isinstance(setting, str) else setting
        return {f"1 - {key}": 1 - value} if self._is_discount_factor(key) else {key: value}

    def _is_discount_factor(self, key: str) -> bool:
        """Return whether to sample 1 − value, because the effective horizon is 1 / (1 − γ)."""
        return key in ("gamma", "gae_lambda") and self.low >= 0.5 and self.high < 1


def _round_to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")


Sweep = dict[str, list[Any] | Range]


def parse_sweep(spec: Mapping[str, Any]) -> Sweep:
    """Parse a sweep specification.

    >>> parse_sweep({"net_arch": "[8],[8,8]", "n_epochs": "2..20"})
    {'net_arch': [[8], [8, 8]], 'n_epochs': Range(low=2.0, high=20.0, is_linear=False)}

    :param spec: For each setting, an iterable of values, or a string in the syntax of `--sweep`.
    :return: For each setting, a list of values or a range.
    :raises InputError: If `spec` is empty or malformed.
    """
    if not (isinstance(spec, Mapping) and spec):
        raise InputError(
            f"sweep needs settings and their values, as in gamma:0.9,0.99, got {spec!r:.60}"
        )
    sweep: Sweep = {}
    for key, values in spec.items():
        try:
            sweep[key] = _parse_values(values) if isinstance(values, str) else _to_list(values)
        except InputError as error:
            raise InputError(f"--sweep {key}: {error}") from None
    return sweep


def get_default_search_space(base_config: RunConfig) -> Sweep:
    """Return the search space that `--optimize` uses without `--sweep`."""
    space: Sweep = {
        "learning_rate": Range(1e-4, 1e-2, is_linear=base_config.settings.learning_rate.is_linear),
        "gamma": Range(0.9, 0.9999),
        "gae_lambda": Range(0.8, 0.99),
        "n_epochs": Range(3, 20),
        "batch_size": [64, 128, 256, 512],
        "clip_range": [0.1, 0.2, 0.3],
        "ent_coef": [0, 0.001, 0.01],
    }
    keys = get_setting_keys(base_config.algo)
    if base_config.algorithm.is_generic:  # ARS has no gamma.
        keys = ["learning_rate"] if base_config.algo == "ars" else ["learning_rate", "gamma"]
    return {key: values for key, values in space.items() if key in keys}


def expand_grid(sweep: Sweep) -> list[dict[str, Any]]:
    """Return the Cartesian product of the values in `sweep`, as one dict of overrides each.

    :raises InputError: If `sweep` contains a range, or has more than `MAX_RUNS` combinations.
    """
    if range_keys := [key for key, values in sweep.items() if isinstance(values, Range)]:
        raise InputError(
            f"--sweep {range_keys[0]}: a range needs --optimize; or list values, as in 1,2,5"
        )
    if (n_variants := math.prod(map(len, sweep.values()))) > MAX_RUNS:
        raise InputError(
            f"sweep has {n_variants:,} variants; one command takes at most {MAX_RUNS:,} runs"
        )
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


def _parse_values(text: str) -> list[Any] | Range:
    if ".." in text:
        try:
            low, high = (float(bound.strip().removeprefix("lin_")) for bound in text.split(".."))
        except ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise InputError(f"a range should be low..high, as in 1e-4..1e-2, got {text!r:.60}")
        return Range(low, high, is_linear="lin_" in text)
    if re.search(r"\d,0\d|,\s*$", text):
        raise InputError(f"separate values with commas, and use a decimal point, got {text!r:.60}")
    return _to_list(parse_yaml(f"[{text}]"))


def _to_list(values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, Mapping):
        raise InputError(f"should be a list of values, got {values!r:.60}")
    items = [
        value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for value in islice(values, MAX_RUNS + 1)
    ]
    if not items:
        raise InputError("has no values")
    return items
