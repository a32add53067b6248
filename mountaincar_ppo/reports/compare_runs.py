"""Create the report of `compare.py runs`."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from mountaincar_ppo.config.algorithms import PPO_ALGORITHMS
from mountaincar_ppo.envs.mountain_car import TaskMetadata, get_task_metadata
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.reports import comparison_tables, plots
from mountaincar_ppo.reports.grouping import SeedGroup, group_runs, has_result
from mountaincar_ppo.reports.html_report import Report, Table
from mountaincar_ppo.reports.lockstep_results import iter_lockstep_tables
from mountaincar_ppo.reports.metric_plots import METRICS_CAPTION, plot_training_metrics
from mountaincar_ppo.reports.plots import Palette
from mountaincar_ppo.reports.policy_plots import (
    ACTION_HEATMAP_CAPTION,
    plot_action_heatmaps,
    plot_value_heatmaps,
)
from mountaincar_ppo.reports.ranking import Ranking, rank_groups
from mountaincar_ppo.reports.reference_policies import ActionHeatmap, get_reference_returns
from mountaincar_ppo.reports.results import create_run_rows
from mountaincar_ppo.reports.run_warnings import list_group_warnings
from mountaincar_ppo.reports.script_results import (
    ScriptGroup,
    create_final_window_table,
    group_scripts,
    summarize_final_window,
)
from mountaincar_ppo.reports.setup_tables import create_hyperparameter_table, create_versions_table
from mountaincar_ppo.reports.statistics import MIN_SEEDS_FOR_EQUIVALENCE
from mountaincar_ppo.reports.sweep_plots import plot_sweep_figures
from mountaincar_ppo.reports.variant_names import shorten_variants
from mountaincar_ppo.runs.discovery import StrPath, find_runs_and_scripts
from mountaincar_ppo.runs.loading import reevaluate_runs
from mountaincar_ppo.runs.trust import list_untrusted_imports

MAX_PLOTTED_TASKS = 12
MAX_SOLVED_TASKS = 4  # Computing the optimal policy takes seconds per task.
# Limits per task:
MAX_PLOTTED_GROUPS = 60
MAX_SWEEP_FIGURES = 8
MAX_DETAILED_GROUPS = 8  # in the heatmaps, the training metrics and the hyperparameter table
MAX_DETAILED_VARIANTS = 5

HEATMAP_ALGORITHMS = (*PPO_ALGORITHMS, "trpo")


def compare_runs(
    folder: StrPath = "logs",
    *,
    out: StrPath | None = None,
    margin: float | None = None,
    trust: bool = False,
) -> Report:
    """Group and rank runs, and write an HTML report with CSV and PNG files.

    :param folder: Directory to search recursively for runs.
    :param out: Report directory; `<folder>/report` by default.
    :param margin: Largest difference in return at which SB3 PPO and the in-house PPO count as
        equivalent. By default, 2 on MountainCar and otherwise 5% of SB3 PPO's median return.
    :param trust: Whether to import the code that the runs name, and reevaluate them with it.
    :return: The report, after it has been written.
    :raises InputError: If `margin` is not positive and finite, no run is finished, a run's files
        are corrupt, or the report directory cannot be created.
    """
    if margin is not None and not 0 < margin < math.inf:
        raise InputError(f"--margin must be a positive number, got {margin}")
    report = create_runs_report(Path(folder), margin, trust)
    return report.write_files(Path(out or Path(folder, "report")))


def create_runs_report(directory: Path, margin: float | None = None, trust: bool = False) -> Report:
    """Create the report of `compare_runs` for the runs under `directory`, without writing it."""
    runs, script_runs = find_runs_and_scripts(directory)
    if trust:
        runs = reevaluate_runs(runs)
    groups = group_runs(runs)
    scripts_by_task = group_scripts(script_runs)
    if not (groups or scripts_by_task):
        advice = "; finish them with --resume" if runs else ""
        n_found = len(runs) + len(script_runs)
        raise InputError(f"none of the {n_found} runs under {directory} is finished{advice}")
    n_runs = sum(group.n_seeds for group in groups)
    for scripts in scripts_by_task.values():
        n_runs += sum(len(group.runs) for group in scripts.values())
    run_count = "1 run" if n_runs == 1 else f"{n_runs} runs"
    report = Report("Comparison of runs", [f"{run_count} under {directory}, grouped by settings."])
    report.notes += list_group_warnings(groups)
    if not trust:
        report.notes += _list_trust_warnings(groups)
    report.csv_tables = {"groups": [], "runs": create_run_rows(runs, script_runs)}
    rankings = rank_groups(groups)
    for index, ranking in enumerate(rankings):
        _add_ranking_tables(report, ranking, margin)
        _add_appendix_tables(report, ranking, directory)
        if ranking.groups[0].runs and index < MAX_PLOTTED_TASKS:
            _add_ranking_figures(report, ranking, solve_task=index < MAX_SOLVED_TASKS)
    for task, scripts in scripts_by_task.items():
        task_groups = [
            group for ranking in rankings if ranking.task == task for group in ranking.groups
        ]
        _add_script_comparison(report, task, scripts, task_groups)
    if groups:
        report.appendix.append(create_versions_table(groups))
    unfinished = [[str(run.path)] for run in runs if not has_result(run)]
    unfinished += [[str(run.path)] for run in script_runs if run.status != "finished"]
    if unfinished:
        report.tables.append(Table("Unfinished runs (excluded)", ["Run directory"], unfinished))
    return report


def _list_trust_warnings(groups: Sequence[SeedGroup]) -> list[str]:
    """Warn about runs in format 1 or 2, whose missing baseline requires untrusted code."""
    warnings = []
    for group in groups:
        imports = list_untrusted_imports(group.config, ("env_kwargs",))
        if imports and group.runs and not group.first_run.stored_baseline:
            warnings.append(
                "The random baseline and the reward threshold are omitted, as they would run"
                f" {' '.join(imports)}. If you trust that code, pass --trust."
            )
    return list(dict.fromkeys(warnings))


def _add_ranking_tables(report: Report, ranking: Ranking, margin: float | None) -> None:
    """Add the ranking, its details, its equivalence tests and its rows of groups.csv."""
    results = [comparison_tables.summarize_group(ranking, group) for group in ranking.groups]
    report.csv_tables["groups"] += [
        comparison_tables.create_group_row(ranking, result) for result in results
    ]
    ranking_table = ranking.create_table()
    report.tables.append(ranking_table)
    if not ranking.groups[0].runs:
        return
    report.tables.append(comparison_tables.create_details_table(ranking, results))
    if ranking.max_seeds > 1 and (pairs := comparison_tables.compare_trainers(ranking, margin)):
        table = comparison_tables.create_equivalence_table(ranking, pairs)
        min_seeds = min(group.n_seeds for pair in pairs for group in (pair.sb3, pair.inhouse))
        advice = ranking.format_seed_advice()
        if min_seeds < MIN_SEEDS_FOR_EQUIVALENCE and advice not in ranking_table.conclusion:
            table = table._replace(conclusion=advice)
        report.tables.append(table)


def _add_appendix_tables(report: Report, ranking: Ranking, directory: Path) -> None:
    """Add the hyperparameters and the lockstep results, whose outcomes are also notes."""
    groups = _select_detailed_groups(ranking.groups)
    report.appendix.append(create_hyperparameter_table(ranking, groups))
    for table in iter_lockstep_tables(ranking, directory):
        report.appendix.append(table)
        report.notes.append(f"{table.title}: {table.conclusion}")


def _add_script_comparison(
    report: Report, task: Task, scripts: dict[str, ScriptGroup], task_groups: Sequence[SeedGroup]
) -> None:
    """Add a table and a plot that compare `scripts` with the best of `task_groups`."""
    top_groups = task_groups[: comparison_tables.MAX_TOP_GROUPS]
    groups: dict[str, SeedGroup | ScriptGroup] = dict(scripts)
    names = shorten_variants(group.variant for group in top_groups)
    groups |= {
        f"{group.algo_label}, {names[group.variant]}": group for group in top_groups if group.runs
    }
    report.tables.append(create_final_window_table(task.env, summarize_final_window(task, groups)))
    title = f"{task._replace(max_episode_steps=None).describe()}, each with its own time limit"
    png = plots.plot_learning_curves(groups, Palette(task_groups, scripts.values()), title)
    report.add_figure("scripts", f"Scripts compared with the built-in trainers. {title}.", png)


def _add_ranking_figures(report: Report, ranking: Ranking, *, solve_task: bool) -> None:
    """Add the plots of `ranking` and, with `solve_task`, the comparison with the optimal policy."""
    groups = {ranking.get_label(group): group for group in ranking.groups if group.runs}
    palette = Palette(ranking.groups)
    metadata, references = None, None
    if solve_task and not ranking.task.env_wrapper:
        metadata = get_task_metadata(ranking.task)
    if metadata:
        references = get_reference_returns(ranking.task, metadata, ranking.n_eval_episodes)
        report.tables.append(comparison_tables.create_optimality_gap_table(ranking, references))

    plotted_groups = dict(islice(groups.items(), MAX_PLOTTED_GROUPS))
    description = f"{ranking.title}."
    if len(plotted_groups) < len(groups):
        description += f" The best {len(plotted_groups)} of {len(groups)} groups."
    png = plots.plot_learning_curves(plotted_groups, palette, ranking.title)
    report.add_figure("curves", f"Learning curves. {description}", png)
    if ranking.max_seeds > 1:
        rows = {
            label: (ranking.get_returns(group), palette.get_color(group))
            for label, group in plotted_groups.items()
        }
        png = plots.plot_seed_returns(rows, references.optimal_return if references else None)
        report.add_figure("seeds", f"Return per seed. {description}", png)
    for figure in islice(plot_sweep_figures(ranking, palette), MAX_SWEEP_FIGURES):
        report.add_figure(*figure)
    detailed_groups = {
        ranking.get_label(group): group for group in _select_detailed_groups(groups.values())
    }
    has_gray = plots.GRAY in map(palette.get_color, detailed_groups.values())
    metrics_palette = Palette(detailed_groups.values()) if has_gray else palette
    if metrics_png := plot_training_metrics(detailed_groups, metrics_palette):
        report.add_figure("metrics", f"{ranking.title}. {METRICS_CAPTION}", metrics_png)
    if metadata and references:
        _add_heatmaps(report, ranking, metadata, references.optimal_heatmap)


def _add_heatmaps(
    report: Report, ranking: Ranking, metadata: TaskMetadata, optimal_heatmap: ActionHeatmap
) -> None:
    """Add the action heatmaps of the detailed groups, and the critics of the best variant."""
    selected = _select_detailed_groups(filter(_supports_heatmaps, ranking.groups))
    if not selected:
        return
    groups = {ranking.get_label(group): group for group in selected}
    png = plot_action_heatmaps(groups, metadata.state_grid, optimal_heatmap)
    report.add_figure("maps", ACTION_HEATMAP_CAPTION, png)
    critic_groups = {
        label: group
        for label, group in groups.items()
        if _get_critic_key(group) == _get_critic_key(selected[0])
    }
    caption = (
        "The value estimates of the best variant's critics, and the optimal value function."
        " A critic is accurate only near the states visited in training."
    )
    report.add_figure("values", caption, plot_value_heatmaps(critic_groups, metadata))


def _get_critic_key(group: SeedGroup) -> tuple[str, float, float]:
    config = group.config
    return config.variant, config.settings.gamma, config.settings.step_penalty


def _select_detailed_groups(ranked_groups: Iterable[SeedGroup]) -> list[SeedGroup]:
    """Select the best variants, each with its best group and then its other algorithms.

    Each preset's best variant is first, so that failing presets appear. Among a variant's other
    algorithms, the two PPO trainers are first, so that they can be compared.
    """
    groups_by_variant: dict[str, list[SeedGroup]] = {}
    best_by_preset: dict[str, str] = {}
    for group in ranked_groups:
        groups_by_variant.setdefault(group.config.variant, []).append(group)
        best_by_preset.setdefault(group.config.preset, group.config.variant)
    variants = list(dict.fromkeys([*best_by_preset.values(), *groups_by_variant]))
    group_lists = [groups_by_variant[variant] for variant in variants[:MAX_DETAILED_VARIANTS]]
    other_groups = [group for groups in group_lists for group in groups[1:]]
    other_groups.sort(key=lambda group: group.algo not in PPO_ALGORITHMS)
    selected = [*(groups[0] for groups in group_lists), *other_groups][:MAX_DETAILED_GROUPS]
    return [group for groups in group_lists for group in groups if group in selected]


def _supports_heatmaps(group: SeedGroup) -> bool:
    """Return whether `group` has a built-in actor and critic that depend only on the raw state."""
    settings = group.config.settings
    is_custom = settings.env_wrapper or settings.policy_kwargs
    return bool(group.runs) and group.algo in HEATMAP_ALGORITHMS and not is_custom
