from unittest.mock import ANY

import numpy as np
import pytest

from mountaincar_ppo import (
    conclude,
)
from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.ranking import rank_groups
from mountaincar_ppo.runs.discovery import find_runs
from mountaincar_ppo.runs.run import Run
from tests.helpers import (
    copy_run_with_overrides,
)

SEED_OFFSETS = np.linspace(-1, 1, 5)


def test_table_shows_range_over_seeds_and_counts_failures(create_ranking):
    ranking = create_ranking({0.1: [82.7, -3.5, 81.2], 0.2: [90, 90, None, None], 0.3: [None]})
    table = ranking.create_table()
    # A failed seed counts as the random policy, whose return is about -40.
    assert float(table.rows[1][3].split()[0]) == pytest.approx(25, abs=0.2)
    assert table.columns[2:6] == ["Learned", "Return", "Worst", "Best"]
    assert [row[2:6] for row in table.rows] == [
        ["2/3", "53.47", "-3.50", "82.70"],
        ["2/4, 2 failed", ANY, "failed", "90.00"],
        ["0/1, 1 failed", "", "", ""],
    ]


@pytest.mark.parametrize(
    ("second_return", "expected_conclusion"),
    [(80, "Rank 1 is significantly better"), (89.5, "Ranks 1 to 2 do not differ significantly")],
)
def test_conclusion_states_significance(create_ranking, second_return, expected_conclusion):
    means = {0.1: 10, 0.2: 90, 0.3: second_return}
    ranking = create_ranking({gamma: mean + SEED_OFFSETS for gamma, mean in means.items()})
    assert [group.settings["gamma"] for group in ranking.groups] == [0.2, 0.3, 0.1]
    assert expected_conclusion in ranking.create_table().conclusion


def test_conclusion_applies_bonferroni_correction(create_ranking):
    # The difference of 1.4 is 2.8 standard errors, so p = 0.023.
    two_groups = create_ranking({0.1: 90 + SEED_OFFSETS, 0.2: 88.6 + SEED_OFFSETS})
    assert "Rank 1 is significantly better" in two_groups.create_table().conclusion
    five_groups = create_ranking(dict.fromkeys((0.3, 0.4, 0.5), 10 + SEED_OFFSETS))
    assert "Ranks 1 to 2" in five_groups.create_table().conclusion


def test_table_uses_algorithm_labels(trained_runs):
    groups = group_runs(Run(trained_runs[algo]) for algo in ("ppo", "inhouse"))
    (ranking,) = rank_groups(groups)
    labels = {row[1].partition(",")[0] for row in ranking.create_table().rows}
    assert labels == {"SB3 PPO", "In-house PPO"}


def test_infrastructure_failure_is_excluded_from_ranking(trained_runs, tmp_path):
    finished = copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "a", 90, seed=1)
    crashed = copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "b", seed=2)
    (crashed / "summary.json").unlink()
    Run(crashed).fail("infrastructure", "Killed\n")
    summary = conclude([finished, crashed])
    (ranking,) = summary.rankings
    assert ranking.get_returns(ranking.groups[0]) == [90]
    assert str(crashed) in summary.remarks[-1]


def test_different_tasks_have_separate_rankings(trained_runs, tmp_path):
    copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "a")
    copy_run_with_overrides(
        trained_runs["inhouse"], tmp_path / "b", preset="unshaped", step_penalty=0
    )
    assert len(rank_groups(group_runs(find_runs(tmp_path)))) == 2


def test_table_shows_steps_if_budgets_differ(trained_runs, tmp_path):
    copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "a", 2)
    longer_run = copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "b", 1, gamma=0.5)
    path = longer_run / "summary.json"
    path.write_text(path.read_text().replace('"timesteps": 512', '"timesteps": 9000'))
    table = rank_groups(group_runs(find_runs(tmp_path)))[0].create_table()
    assert [row[table.columns.index("Steps")] for row in table.rows] == ["512", "9,000"]


@pytest.mark.parametrize(
    ("command", "expected_advice"),
    [
        ("train.py --seed 3", "python train.py --seed 0-9"),
        ("train.py --optimize --n-trial-seeds 2", "--n-trial-seeds 5"),
    ],
)
def test_seed_advice_depends_on_command(trained_runs, tmp_path, command, expected_advice):
    path = copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "run", command=command)
    (ranking,) = rank_groups(group_runs([Run(path)]))
    assert ranking.format_seed_advice().endswith(expected_advice)
