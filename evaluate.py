"""Evaluate, render or export trained policies, or evaluate a custom policy function."""

import argparse
import json
import sys
from pathlib import Path

from mountaincar_ppo import streams
from mountaincar_ppo.cli import common
lazy from mountaincar_ppo.cli.evaluate_output import print_evaluation
lazy from mountaincar_ppo.evaluation.api import EvaluationOptions, run_evaluation


def parse_arguments() -> argparse.Namespace:
    """Parse the command line. Each `dest` except `json` is a keyword of `evaluate`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="run directories, their parents, or SB3 .zip models (default: the latest runs)",
    )
    parser.add_argument(
        "--policy",
        metavar="MODULE.FUNCTION",
        help="also evaluate a function from one observation to one action",
    )
    parser.add_argument(
        "--episodes",
        type=int,
        metavar="N",
        help="episodes per policy (default: as in the final evaluation, and 3 for --render)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        metavar="S",
        help="episode i is reset with seed S + i (default: the episodes of summary.json)",
    )
    parser.add_argument(
        "--hyperparams",
        nargs="+",
        action="extend",
        metavar="KEY:VALUE",
        help="override step_penalty, max_episode_steps, env_kwargs or info_keywords",
    )
    parser.add_argument("--stochastic", action="store_true", help="sample actions, as in training")
    parser.add_argument(
        "--load-best",
        action="store_true",
        help="load the best model instead of the final one",
    )
    parser.add_argument(
        "--load-checkpoint",
        metavar="STEPS|all",
        help="load a snapshot that --save-freq saved, or all of them",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--render", action="store_true", help="render episodes in a window")
    parser.add_argument(
        "--gif",
        type=Path,
        metavar="FILE.gif",
        help="record one episode of each policy, side by side; needs no display",
    )
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE.csv",
        help="write each step of the first policy's first episode, and plot them in FILE.png",
    )
    parser.add_argument(
        "--export-sb3",
        type=Path,
        metavar="DIRECTORY",
        help="write one run's model.zip for SB3, instead of evaluating",
    )
    parser.add_argument(
        "--export-onnx",
        type=Path,
        metavar="FILE.onnx",
        help="write one run's policy as ONNX, instead of evaluating",
    )
    parser.add_argument(
        "--env",
        metavar="ID",
        help="the environment of a .zip model or --policy; or a run's module:Id, to trust it",
    )
    parser.add_argument(
        "--vec-normalize",
        metavar="FILE|none",
        help="the VecNormalize statistics of a .zip model, or none if it takes raw observations",
    )
    common.add_vec_env_argument(parser)
    common.add_trust_argument(parser)
    common.add_log_folder_argument(parser)
    return parser.parse_args()


def run_evaluate_command(args: argparse.Namespace) -> int:
    """Run the evaluation, print its results and return the exit status."""
    stdout = streams.reserve_stdout() if args.json else sys.stdout
    evaluation = run_evaluation(EvaluationOptions(**common.get_keyword_arguments(args, "json")))
    if args.json:
        print(json.dumps(evaluation.rows, indent=2), file=stdout, flush=True)
        for message in evaluation.warnings:
            print(message, file=sys.stderr)
    elif evaluation.rows:
        print_evaluation(evaluation)
    for message in evaluation.output_messages:
        print(message, file=sys.stderr)
    return 0


def main() -> int:
    """Run the command and return its exit status."""
    args = parse_arguments()
    return common.run_command(lambda: run_evaluate_command(args))


if __name__ == "__main__":
    sys.exit(main())
