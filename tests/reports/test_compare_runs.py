from html.parser import HTMLParser
from unittest.mock import ANY

import pytest

from mountaincar_ppo import InputError, compare_runs, results
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.reports.compare_runs import _select_detailed_groups, create_runs_report
from mountaincar_ppo.reports.comparison_tables import compare_trainers
from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.ranking import rank_groups
from mountaincar_ppo.runs.discovery import find_runs
from tests.helpers import copy_run_with_overrides, read_csv_rows, run_command

pytestmark = pytest.mark.usefixtures("in_process")


def test_report_groups_runs_by_settings_and_tests_equivalence(trained_runs, tmp_path, monkeypatch):
    monkeypatch.setattr("mountaincar_ppo.reports.compare_runs.MAX_SOLVED_TASKS", 0)
    sb3_run, inhouse_run = trained_runs["ppo"], trained_runs["inhouse"]
    for seed in range(12):
        copy_run_with_overrides(sb3_run, tmp_path / f"a{seed}", 80 + seed / 10, seed=seed)
        preset = "renamed" if seed == 11 else "default"
        inhouse_return = 81 + seed / 10 if seed else -30
        copy_run_with_overrides(
            inhouse_run, tmp_path / f"b{seed}", inhouse_return, seed=seed, preset=preset
        )
    copy_run_with_overrides(inhouse_run, tmp_path / "other", 5, gamma=0.5)
    unfinished = copy_run_with_overrides(inhouse_run, tmp_path / "unfinished", seed=50)
    (unfinished / "summary.json").unlink()

    report = create_runs_report(tmp_path)

    assert [
        (
            row["group"].split()[-2:],
            row["seeds"],
            row["learned"],
            row["iqm"],
            row["never_reached_70"],
        )
        for row in report.csv_tables["groups"]
    ] == [
        ([ANY, "ppo"], 12, 12, pytest.approx(80.55), 12),
        (["gamma:0.99", "inhouse"], 12, 11, pytest.approx(81.55), 12),
        (["gamma:0.5", "inhouse"], 1, 1, 5, 1),
    ]
    rows_by_title = {table.title: table.rows for table in report.tables}
    ((variant, outcome, _, difference, _),) = rows_by_title["In-house PPO vs. SB3 PPO"]
    assert (variant, outcome, difference[:5]) == ("default gamma:0.99", "equivalent", "+1.00")
    assert rows_by_title["Unfinished runs (excluded)"] == [[str(unfinished)]]
    assert report.csv_tables["runs"] == results(tmp_path)
    assert "seeds_1" in report.figures


def test_preset_names_are_escaped_in_every_output(trained_runs, tmp_path):
    names = ["<script>alert(1)</script>", "=1+1", "[/bold] $\\x$ 山"]
    for index, name in enumerate(names):
        overrides = {"preset": name, "n_epochs": index + 1, "env": "Unregistered-v0"}
        copy_run_with_overrides(trained_runs["inhouse"], tmp_path / str(index), **overrides)

    output = run_command("compare", "runs", tmp_path).stdout

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attrs: tags.append((tag, dict(attrs)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report/report.html").read_text())
    assert all(name in texts and name in output for name in names)
    assert "script" not in dict(tags)
    assert [attrs["src"][:14] for tag, attrs in tags if tag == "img"] == 2 * ["data:image/png"]
    for filename in ("groups.csv", "runs.csv"):
        presets = {row["preset"] for row in read_csv_rows(tmp_path / "report" / filename)}
        assert presets == {names[0], "'=1+1", names[2]}


def test_empty_directory_is_rejected(tmp_path):
    assert "no runs under" in run_command("compare", "runs", tmp_path, status=2).stderr
    assert not (tmp_path / "report").exists()


def test_corrupt_summary_is_rejected_before_writing_report(copy_run, tmp_path):
    (copy_run("ppo") / "summary.json").write_text("{")
    with pytest.raises(InputError, match=r"ppo/summary\.json is "):
        compare_runs(tmp_path)
    assert not (tmp_path / "report").exists()


def test_report_omits_inapplicable_parts_and_plots_failing_preset(trained_runs, tmp_path):
    source = trained_runs["inhouse"]
    # Each gamma comes from a separate command, so these runs are not a sweep.
    for index, gamma in enumerate([0.9, 0.8, 0.7, 0.6, 0.5, 0.4]):
        overrides = {"gamma": gamma, "preset_had": {"gamma": 0.99}, "command": f"train.py {index}"}
        copy_run_with_overrides(source, tmp_path / f"{index}", 80 + index, **overrides)
    overrides = {"preset": "article", "normalize": False, "preset_had": {}}
    copy_run_with_overrides(source, tmp_path / "last", -30, **overrides)

    report = create_runs_report(tmp_path)

    assert list(report.figures) == ["curves_1", "metrics_1", "maps_1", "values_1"]
    expected_columns = ["#", "Variant", "Learned", "Return", "Raw return", "Episode length"]
    assert report.tables[0].columns == expected_columns
    selected = _select_detailed_groups(rank_groups(group_runs(find_runs(tmp_path)))[0].groups)
    assert [group.config.preset for group in selected[:2]] == ["default", "article"]


def test_heatmaps_show_both_trainers(copy_run, tmp_path, monkeypatch):
    plotted_algos = []

    def record_groups(groups, *_):
        plotted_algos.append({group.algo for group in groups.values()})
        return b""

    for name in ("plot_action_heatmaps", "plot_value_heatmaps"):
        monkeypatch.setattr(f"mountaincar_ppo.reports.compare_runs.{name}", record_groups)
    for algo in ("ppo", "inhouse", "ppo_lstm"):
        copy_run(algo)
    create_runs_report(tmp_path)
    assert plotted_algos == [{"ppo", "inhouse"}] * 2


@pytest.mark.parametrize(
    ("command", "n_seeds", "expected_advice"),
    [
        ("train.py", 1, "python train.py --seed 0-9"),
        ("train.py --seed 0 1 -f 'my logs'", 2, "python train.py -f 'my logs' --seed 0-9"),
        ("mountaincar-train --seed=0", 1, "mountaincar-train --seed 0-9"),
        ("my_script.py", 1, "--seed 0-9"),
        ("train.py 'truncated", 1, "--seed 0-9"),
    ],
)
def test_report_gives_one_command_for_more_seeds(
    trained_runs, tmp_path, monkeypatch, command, n_seeds, expected_advice
):
    monkeypatch.setattr("mountaincar_ppo.reports.compare_runs.MAX_PLOTTED_TASKS", 0)
    for algo, score in [("ppo", 80), ("inhouse", 10)]:
        for seed in range(n_seeds):
            path = tmp_path / f"{algo}{seed}"
            copy_run_with_overrides(
                trained_runs[algo], path, score + seed, seed=seed, command=command
            )
    conclusions = [table.conclusion for table in create_runs_report(tmp_path).tables]
    (advice,) = (text for text in conclusions if "--seed" in text)
    assert advice.endswith(f":\n  {expected_advice}")


def test_custom_classes_have_separate_rows_and_no_equivalence_test(
    trained_runs, tmp_path, monkeypatch
):
    def get_identity(config):  # The preset name stands for `algo_class`.
        return {"algo": config.preset if "." in config.preset else config.algo}

    monkeypatch.setattr(RunConfig, "get_identity", get_identity)
    copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "inhouse", 5)
    copy_run_with_overrides(trained_runs["ppo"], tmp_path / "custom", 4, preset="a.MyPPO")
    for score, name in [(3, "a.Other"), (2, "b.Other")]:
        overrides = {"preset": name, "n_epochs": score}
        copy_run_with_overrides(trained_runs["ppo"], tmp_path / name, score, **overrides)

    (ranking,) = rank_groups(group_runs(find_runs(tmp_path)))

    labels = [row[1].partition(",")[0] for row in ranking.create_table().rows]
    assert labels == ["In-house PPO", "MyPPO", "a.Other", "b.Other"]
    assert compare_trainers(ranking) == []
