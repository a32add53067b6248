"""Tables with one row per policy, showing the mean and standard deviation over episodes."""

import math
from collections.abc import Sequence

from mountaincar_ppo.envs.policy_evaluation import EvaluationResult
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.reports.html_report import Table, format_number
from mountaincar_ppo.reports.ranking import Ranking, format_timesteps
from mountaincar_ppo.runs.logger import read_last_update
from mountaincar_ppo.runs.run import Run


def create_evaluation_table(title: str, results: Sequence[tuple[str, EvaluationResult]]) -> Table:
    """Create a table with one row per `(label, result)` pair in `results`."""
    keywords = list(dict.fromkeys(keyword for _, result in results for keyword in result.info))
    is_shaped = any(
        not math.isclose(result.shaped_return, result.raw_return) for _, result in results
    )
    rows = []
    for label, result in results:
        row = [label, f"{result.shaped_return:.2f} ± {result.shaped_return_std:.2f}"]
        row.append(f"{result.raw_return:.2f} ± {result.raw_return_std:.2f}" if is_shaped else "")
        row.append(f"{result.length:.0f} ± {result.length_std:.0f}")
        row.append("" if result.success_rate is None else f"{result.success_rate:.0%}")
        row += [format_number(result.info[key]) if key in result.info else "" for key in keywords]
        rows.append(row)
    columns = ["Run", "Return", "Raw return", "Episode length", "Success rate", *keywords]
    return Table(title, columns, rows).drop_empty_columns()


def create_runs_table(ranking: Ranking) -> Table:
    """Create the table for a single variant with one seed per algorithm."""
    runs = [group.first_run for group in ranking.groups]
    results = [
        (ranking.get_label(group), group.first_run.summary.score) for group in ranking.groups
    ]
    training_cells = [
        [
            _format_last10_return(run, ranking.task),
            "" if ranking.shared_budget else format_timesteps([run]),
        ]
        for run in runs
    ]
    if ranking.random_result:
        results.append(("random policy", ranking.random_result))
        training_cells.append(["", ""])
    table = create_evaluation_table(ranking.title, results)
    return table._replace(
        columns=[*table.columns, "Last 10", "Steps"],
        rows=[[*row, *cells] for row, cells in zip(table.rows, training_cells, strict=True)],
        note=_format_note(runs, ranking),
        full_names=ranking.full_names,
    ).drop_empty_columns()


def _format_note(runs: Sequence[Run], ranking: Ranking) -> str:
    sentences = [f"Each policy was evaluated on the same {ranking.n_eval_episodes} episodes."]
    if (random := ranking.random_result) and random.episodes != ranking.n_eval_episodes:
        sentences.append(f"An earlier release ran the random policy on only {random.episodes}.")
    if any(run.summary.eval_on_preset_task for run in runs):
        sentences.append("The evaluation is on the task in the title, not on the training task.")
    if any(_format_last10_return(run, ranking.task) for run in runs):
        sentences.append("Last 10 is the mean return of the last 10 training episodes.")
    return " ".join(sentences)


def _format_last10_return(run: Run, task: Task) -> str:
    """Format the last 10 training episodes' mean return, or "" if `run` trained on another task."""
    update = read_last_update(run.path)
    if not (update and run.summary.episodes and Task.from_config(run.config) == task):
        return ""
    return f"{update.last10_return:.1f}"
