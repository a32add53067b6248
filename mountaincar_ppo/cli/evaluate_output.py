"""Console output of evaluate.py and `compare.py lockstep`."""

from collections.abc import Sequence

from mountaincar_ppo.cli.console import console, print_columns, print_line, print_table
from mountaincar_ppo.lockstep.comparison import TOLERANCES, LockstepResult, LockstepSummary
lazy from mountaincar_ppo.evaluation.api import Evaluation


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the heading, tables and warnings of an evaluation."""
    print_line(evaluation.heading)
    for table in evaluation.tables:
        print_table(table)
    for warning in evaluation.warnings:
        console.print(warning)


def print_lockstep_summary(results: Sequence[LockstepResult], summary: LockstepSummary) -> None:
    """Print the coverage of each case, the maximum difference at each stage, and the outcome."""
    config = results[0].config
    print_line(
        f"SB3 PPO vs. In-house PPO on {config.env}, preset {config.preset}, seed {config.seed}."
    )
    for case_number, result in enumerate(results, start=1):
        settings = result.config.settings
        print_line(
            f"Case {case_number}, n_envs:{settings.n_envs} batch_size:{settings.batch_size}"
            f" learning_rate:{settings.learning_rate.serialize()}: {result.n_updates} updates,"
            f" {result.n_optimizer_steps} optimizer steps, {result.n_truncations} truncations,"
            f" {result.n_terminations} terminations."
        )
    rows = []
    for stage, tolerance in TOLERANCES.items():
        difference = summary.max_differences[stage]
        cells = [f"{difference:.1e}", f"{tolerance:.0e}"] if tolerance else ["", "exact"]
        rows.append([stage, *cells, "ok" if difference <= tolerance else "DIFFERS"])
    print_columns(["Stage", "Max difference", "Tolerance", ""], rows)
    n_perturbed = sum(result.n_perturbed_samples for result in results)
    print_line(
        f"Samples perturbed away from a gradient discontinuity, in both trainers: {n_perturbed}."
    )
    print_line(summary.message)
