"""The command line and the package versions that created a run."""

import shlex
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from mountaincar_ppo.config.algorithms import Algorithm
from mountaincar_ppo.version import __version__

PROJECT_PACKAGE = "mountaincar-ppo"
COMMON_PACKAGES = ("gymnasium", "numpy")
INHOUSE_PACKAGES = ("numba",)
SB3_PACKAGES = ("stable-baselines3", "sb3-contrib", "torch")


@cache
def get_installed_versions() -> dict[str, str]:
    """Return the version of each installed package that can affect results."""
    versions = {PROJECT_PACKAGE: __version__}
    for name in (*SB3_PACKAGES, *COMMON_PACKAGES, *INHOUSE_PACKAGES):
        with suppress(PackageNotFoundError):  # the in-house PPO runs without torch
            versions[name] = version(name)
    return versions


def get_provenance() -> dict[str, Any]:
    """Return the `command` and `versions` entries of config.yml."""
    command = shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])[:10_000]
    return {"command": command, "versions": get_installed_versions()}


def select_versions(algorithm: Algorithm, versions: dict[str, Any]) -> dict[str, str]:
    """Return the entries of `versions` that can affect the results of `algorithm`."""
    names = (
        PROJECT_PACKAGE,
        *COMMON_PACKAGES,
        *(INHOUSE_PACKAGES if algorithm.is_inhouse else SB3_PACKAGES),
    )
    return {name: f"{versions.get(name, 'unknown')!s:.40}" for name in names}


def format_version_changes(old: dict[str, str], new: dict[str, str]) -> str:
    """Describe the versions that differ, or return an empty string.

    >>> format_version_changes({"numpy": "2.3", "numba": "0.68"}, {"numpy": "2.4", "numba": "0.68"})
    'numpy 2.3, now 2.4'
    """
    return "; ".join(
        f"{name} {old[name]}, now {new[name]}" for name in old if old[name] != new[name]
    )
