"""Shorten long variant names for tables, legends and progress lines."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from mountaincar_ppo.envs.file_tracking import hash_values
from mountaincar_ppo.runs.run import Run

MAX_NAME_LENGTH = 56
MAX_DISTINCT_LENGTH = 72  # of a name's parts, if they are needed to distinguish it from another
MAX_PART_LENGTH = 30  # of the preset name, or of one override
ID_LENGTH = 6
# A space before `key:value` or `(code 1a2b3c)`. Other spaces are inside a value.
_PART_SEPARATOR = re.compile(r" (?=\w+:\S|\()")


def shorten_variants(
    variants: Iterable[str], omitted_overrides: Sequence[str] = ()
) -> dict[str, str]:
    """Shorten each long name to its preset, the overrides that distinguish it, and a checksum.

    The checksum is of the full name, for two names that differ only in an omitted part.

    :param variants: The full names of the variants that are displayed together.
    :param omitted_overrides: Overrides to remove from every name, whatever its length.
    :return: The name to display, by full name.
    """
    names = {variant: remove_overrides(variant, omitted_overrides) for variant in variants}
    part_sets = [set(_PART_SEPARATOR.split(name)) for name in names.values()]
    part_counts = Counter(part for parts in part_sets for part in parts)
    for variant, name in names.items():
        if len(name) > MAX_NAME_LENGTH:
            text = " ".join(_select_parts(name, part_sets, part_counts))
            names[variant] = min(name, f"{text} …#{hash_values([variant])[:ID_LENGTH]}", key=len)
    name_counts = Counter(names.values())
    return {variant: name if name_counts[name] == 1 else variant for variant, name in names.items()}


def format_run_name(run: Run, variants: Iterable[str] = ()) -> str:
    """Return `run.short_name`, with a long variant shortened relative to the other `variants`."""
    variant = run.config.variant
    if len(variant) <= MAX_NAME_LENGTH:
        return run.short_name
    return f"{shorten_variants([variant, *variants])[variant]}/{run.path.name}"


def remove_overrides(variant: str, overrides: Sequence[str]) -> str:
    """Return `variant` without `overrides`."""
    padded_variant = f"{variant} "
    for override in overrides:
        padded_variant = padded_variant.replace(f" {override} ", " ")
    return padded_variant.rstrip()


def _select_parts(name: str, part_sets: Sequence[set[str]], part_counts: Counter[str]) -> list[str]:
    """Select the preset, the overrides that other names lack, and then any others that fit."""
    preset, *overrides = parts = _PART_SEPARATOR.split(name)
    selected = {preset}
    length = len(_elide_middle(preset))
    similar_sets = [other for other in part_sets if preset in other]
    for override in sorted(overrides, key=part_counts.__getitem__):
        remaining_sets = [other for other in similar_sets if override in other]
        is_distinguishing = len(remaining_sets) < len(similar_sets)
        max_length = MAX_DISTINCT_LENGTH if is_distinguishing else MAX_NAME_LENGTH - ID_LENGTH - 3
        if (new_length := length + 1 + len(_elide_middle(override))) <= max_length:
            selected.add(override)
            length, similar_sets = new_length, remaining_sets
    return [_elide_middle(part) for part in parts if part in selected]


def _elide_middle(part: str) -> str:
    if len(part) <= MAX_PART_LENGTH:
        return part
    n_kept = (MAX_PART_LENGTH - 1) // 2
    return f"{part[:n_kept]}…{part[-n_kept:]}"
