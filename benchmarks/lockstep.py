"""Run lockstep on every bundled preset, and print the maximum difference at each stage.

python -m benchmarks.lockstep [--seeds 3]
"""

import argparse
import sys

from benchmarks.measure import print_heading, print_row
from mountaincar_ppo.config.presets import BUNDLED_PRESETS
from mountaincar_ppo.config.yaml_io import read_yaml
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.lockstep.api import run_lockstep
from mountaincar_ppo.lockstep.comparison import TOLERANCES, summarize_results
from mountaincar_ppo.training.base_configs import load_preset_configs
from mountaincar_ppo.training.run_configs import plan_runs


def main() -> int:
    """Run the benchmark, and return 1 if any stage exceeds its tolerance."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds per preset")
    seeds = range(parser.parse_args().seeds)
    results = []
    for env, presets in read_yaml(BUNDLED_PRESETS).items():
        base_configs = load_preset_configs(env, list(presets), ["ppo"]).configs
        for config in plan_runs(base_configs, [{}], seeds, EnvChecker()):
            result = run_lockstep(config)
            results.append(result)
            if result.first_failure:
                print(
                    config.get_identity(), result.first_failure, result.max_differences, flush=True
                )
    n_optimizer_steps = sum(result.n_optimizer_steps for result in results)
    title = f"{len(results)} runs, {n_optimizer_steps:,} optimizer steps"
    print_heading(title, "Stage", "Max difference", "Tolerance")
    for stage, difference in summarize_results(results).max_differences.items():
        print_row(stage, f"{difference:.1e}", f"{TOLERANCES[stage]:.0e}")
    return int(any(result.first_failure for result in results))


if __name__ == "__main__":
    sys.exit(main())
