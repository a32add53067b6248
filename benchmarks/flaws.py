"""Run the script checker on PPO scripts in five styles, with and without injected bugs.

    python -m benchmarks.flaws [STYLE...] [--seeds 5]

Exits with 1 if a correct script fails a check, or if over 5% of the bugs are missed.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from benchmarks.measure import print_heading, print_row
from mountaincar_ppo import check_script

SCRIPTS_DIRECTORY = Path(__file__).with_name("scripts")
CHECK_BY_BUG = {
    "timeout": "timeout",
    "reset_bootstrap": "timeout",
    "clipped_action": "first_ratio",
    "stale_policy": "first_ratio",
    "broadcast": "first_ratio",
    "leak": "episode_boundary",
    "timeout_leak": "episode_boundary",
    "value_leak": "episode_boundary",
    "wrong_sign": "learns",
    "late_rewards": "learns",
    "early_rewards": "learns",
    "detached": "learns",
    "limit_leak": "episode_boundary",
    "unclipped": "action_bounds",
    "entropy": "entropy",
    "clipped_sample": "clipped_sample",
    "autoreset": "autoreset",
}
COMMON_CASES = ["", "timeout", "clipped_action", "leak", "wrong_sign", "late_rewards"]
CASES = {
    "full_batch": [
        *COMMON_CASES,
        "unclipped",
        "broadcast",
        "value_leak",
        "timeout clipped_action",
        "entropy",
        "clipped_sample",
        "broadcast leak entropy",
    ],
    "vectorized": [
        *COMMON_CASES,
        "unclipped",
        "broadcast",
        "reset_bootstrap",
        "timeout_leak",
        "early_rewards",
        "next_step",
        "autoreset",
    ],
    "episodic": [*COMMON_CASES, "unclipped", "stale_policy"],
    "stock_sb3": COMMON_CASES,
    "discrete": [
        "",
        "timeout",
        "leak",
        "limit_leak",
        "wrong_sign",
        "late_rewards",
        "detached",
        "entropy",
    ],
}
SEED_STRIDE = 10  # A check also uses the next few seeds.
MIN_DETECTION_RATE = 0.95

type StatusCounts = Counter[tuple[str, str]]  # by check name and status


def count_statuses(style: str, flags: list[str], n_seeds: int, jobs: int | None) -> StatusCounts:
    script = SCRIPTS_DIRECTORY / f"{style}.py"
    counts: StatusCounts = Counter()
    for seed in range(0, SEED_STRIDE * n_seeds, SEED_STRIDE):
        result = check_script(script, flags, checks_only=True, seed=seed, jobs=jobs)
        counts.update(result.checks.items())
    return counts


def select_counts(counts: StatusCounts, status: str) -> dict[str, int]:
    return {check: count for (check, actual), count in counts.items() if actual == status}


def format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{check} {count}" for check, count in counts.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("styles", nargs="*", help=f"from {', '.join(CASES)} (default: all)")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    print_heading(
        "Check results over seeds", "Style", "Bugs", "Detected", "Other failures", "Unknown"
    )
    n_injected = n_detected = n_false_positives = 0
    for style in args.styles or CASES:
        for flags in map(str.split, CASES[style]):
            bugs = [flag for flag in flags if flag in CHECK_BY_BUG]  # Other flags are benign.
            counts = count_statuses(style, flags, args.seeds, args.jobs)
            failures = select_counts(counts, "fail")
            n_hits = sum(failures.pop(CHECK_BY_BUG[bug], 0) for bug in bugs)
            n_injected += len(bugs) * args.seeds
            n_detected += n_hits
            if not bugs:
                n_false_positives += sum(failures.values())
            detected = f"{n_hits} of {len(bugs) * args.seeds}" if bugs else ""
            unknown = format_counts(select_counts(counts, "unknown"))
            print_row(style, " ".join(flags) or "none", detected, format_counts(failures), unknown)
    print(f"\nDetected {n_detected} of {n_injected} bugs.")
    print(f"Correct scripts failed {n_false_positives} checks.")
    return int(n_false_positives > 0 or n_detected < MIN_DETECTION_RATE * n_injected)


if __name__ == "__main__":
    sys.exit(main())
