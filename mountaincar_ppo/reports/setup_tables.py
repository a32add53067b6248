"""Tables that describe how the runs were trained: hyperparameters, libraries and code."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mountaincar_ppo.config.algorithms import SB3_PPO
from mountaincar_ppo.config.presets import Presets
from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.envs.mountain_car import ARTICLE_TASK
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.html_report import Table
from mountaincar_ppo.reports.ranking import Ranking
from mountaincar_ppo.runs.code_version import format_id

MISSING_CELL = "–"
_DISABLED_CELLS = {"null", "false", "[]", "{}", MISSING_CELL}


def create_hyperparameter_table(ranking: Ranking, groups: Sequence[SeedGroup]) -> Table:
    """Create a table with one column per group, after the article's if the task is Mountain Car.

    :param ranking: The ranking that labels the groups.
    :param groups: The groups of `ranking` to show.
    :return: The table, in which the values that differ from the article's are highlighted.
    """
    has_ppo_settings = not all(group.config.settings.is_generic for group in groups)
    article = _load_article_settings(ranking.task.env) if has_ppo_settings else {}
    columns = [("Article", article)] if article else []
    columns += [(ranking.get_label(group), group.settings) for group in groups]
    rows: list[list[str]] = []
    highlighted_cells = set()
    for key in dict.fromkeys(key for _, settings in columns for key in settings):
        cells = [
            format_value(settings[key]) if key in settings else MISSING_CELL
            for _, settings in columns
        ]
        if _DISABLED_CELLS.issuperset(cells):
            continue
        for column_index, cell in enumerate(cells, start=1):
            if key in article and cell not in (cells[0], MISSING_CELL):
                highlighted_cells.add((len(rows), column_index))
        rows.append([key, *cells])

    notes = ["Settings that are disabled or empty in every column are omitted."]
    if article:
        notes.insert(0, "Values that differ from the article's are highlighted.")
    if any(MISSING_CELL in row for row in rows):
        notes.append("A dash marks a setting that does not apply, or has the library's default.")
    if len(groups) < len(ranking.groups):
        notes.append("runs.csv has the settings of every run.")
    return Table(
        f"Hyperparameters: {ranking.task_description}",
        ["Setting", *(label for label, _ in columns)],
        rows,
        " ".join(notes),
        text_columns=len(columns) + 1,
        highlighted_cells=frozenset(highlighted_cells),
    )


def _load_article_settings(env: str) -> dict[str, Any]:
    """Return the settings of the preset `article`, or nothing for another environment."""
    if env == ARTICLE_TASK.env:
        with suppress(InputError):  # Stored runs do not depend on an edited hyperparams.yml.
            return Presets(env).get_settings("article", SB3_PPO).to_dict(SB3_PPO)
    return {}


def create_versions_table(groups: Sequence[SeedGroup]) -> Table:
    """Create a table of the library and code versions that the runs recorded, by algorithm."""
    labels_by_version: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for group in groups:
        for run in group.runs + group.failed:
            versions = run.versions | {"training code": run.code_version.training_id}
            if checksums := run.code_version.environment:
                versions[f"code of {run.config.env}"] = format_id(checksums)
            for component, version in versions.items():
                labels_by_version[component, version].add(group.algo_label)
    rows = [
        [component, version, ", ".join(sorted(labels))]
        for (component, version), labels in sorted(labels_by_version.items())
    ]
    note = (
        "These are the versions at training time. The version of code is a checksum of the files"
        " in a run's code_version.json."
    )
    return Table("Versions", ["Component", "Version", "Used by"], rows, note, text_columns=3)
