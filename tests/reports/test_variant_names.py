from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from mountaincar_ppo.reports.compare_runs import create_runs_report
from mountaincar_ppo.reports.variant_names import format_run_name, shorten_variants
from mountaincar_ppo.runs.run import Run
from tests.helpers import copy_run_with_overrides

COMMON_OVERRIDES = "n_steps:64 batch_size:32 net_arch:[8,8] max_episode_steps:50 vf_coef:0.75"


def test_short_names_are_unchanged():
    names = ["default", "default n_epochs:5 (code 1a2b3c)"]
    assert list(shorten_variants(names).values()) == names


def test_shortened_names_keep_swept_overrides():
    sweep = list(product(["learning_rate:0.00012345", "learning_rate:0.001"], ["a:1", "a:2"]))
    variants = [f"default {COMMON_OVERRIDES} {first} {second}" for first, second in sweep]
    for name, overrides in zip(shorten_variants(variants).values(), sweep, strict=True):
        assert {"default", *overrides} <= set(name.split())
        assert len(name) <= 56


@given(st.sets(st.text("ab :", max_size=8), min_size=2))
def test_names_that_differ_inside_long_value_stay_distinct(differences):
    variants = [f"default env_kwargs:{'x' * 90}{text}{'y' * 90}" for text in differences]
    names = set(shorten_variants(variants).values())
    assert len(names) == len(variants)
    assert max(map(len, names)) <= 81


def test_report_lists_full_name_of_shortened_variant(trained_runs, tmp_path, monkeypatch):
    monkeypatch.setattr("mountaincar_ppo.reports.compare_runs.MAX_PLOTTED_TASKS", 0)
    run = Run(copy_run_with_overrides(trained_runs["inhouse"], tmp_path / "run"))
    variant = run.config.variant

    report = create_runs_report(tmp_path)

    label = report.tables[0].rows[0][1].removeprefix("In-house PPO, ")
    assert len(label) <= 56 < len(variant)
    assert f"<dt>{label}</dt><dd>{variant}</dd>" in report._repr_html_()
    assert report.csv_tables["groups"][0]["variant"] == variant
    assert format_run_name(run) == f"{label}/run"
