from importlib.metadata import version

from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.ranking import rank_groups
from mountaincar_ppo.reports.setup_tables import create_hyperparameter_table, create_versions_table
from mountaincar_ppo.runs.run import Run
from tests.helpers import copy_run_with_overrides


def test_hyperparameter_table_highlights_differences_from_article(create_fake_run):
    (ranking,) = rank_groups(group_runs([create_fake_run(80, gamma=0.9)]))
    table = create_hyperparameter_table(ranking, ranking.groups)
    assert table.columns == ["Setting", "Article", "In-house PPO, default gamma:0.9"]
    assert [table.rows[row] for row, _ in sorted(table.highlighted_cells)] == [
        ["normalize", "false", "true"],
        ["gamma", "0.99", "0.9"],
    ]
    assert table._repr_html_().count("<mark>") == 2


def test_hyperparameter_table_of_other_environment_has_no_article(trained_runs, tmp_path):
    runs = [
        Run(copy_run_with_overrides(trained_runs[algo], tmp_path / algo, score, env="Other-v0"))
        for algo, score in [("ppo", 2), ("trpo", 1)]
    ]
    (ranking,) = rank_groups(group_runs(runs))
    rows = create_hyperparameter_table(ranking, ranking.groups).rows
    assert ["clip_range", "0.2", "–"] in rows
    assert ["cg_damping", "–", "0.1"] in rows


def test_versions_table_shows_recorded_versions(trained_runs, tmp_path):
    sb3_run = Run(trained_runs["ppo"])
    old_path = copy_run_with_overrides(
        trained_runs["inhouse"], tmp_path / "old", versions={"numpy": "1.0"}
    )
    rows = create_versions_table(group_runs([sb3_run, Run(old_path)])).rows
    assert ["numpy", "1.0", "In-house PPO"] in rows
    assert ["numpy", version("numpy"), "SB3 PPO"] in rows
    assert ["training code", sb3_run.code_version.training_id, "SB3 PPO"] in rows
