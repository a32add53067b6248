"""The `info_keywords` setting. `InfoMetricsEnv` reports a cost of 6 at the end of an episode."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mountaincar_ppo import InputError, conclude, evaluate, results, train
from mountaincar_ppo.config import rl_zoo
from mountaincar_ppo.envs.info_metrics import RESERVED_NAMES, get_column_names
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.training.worker import train_run
from tests.envs.helpers import parametrize_algorithms
from tests.helpers import (
    create_config,
    get_nonconforming_env_id,
    read_csv_rows,
    read_scalars,
    train_in_process,
)
from tests.interruption import train_until

pytestmark = pytest.mark.usefixtures("in_process")

COST = "=cost, €"
ENV_ID = get_nonconforming_env_id("InfoMetricsEnv")
SETTINGS = {"env": ENV_ID, "n_steps": 24, "n_epochs": 1, "net_arch": [4], "n_timesteps": 72}


@parametrize_algorithms
def test_keyword_appears_in_all_logs_and_results_after_resume(tmp_path, algo):
    config = create_config(algo, info_keywords=[COST, "success"], **SETTINGS)
    (run,) = create_runs(tmp_path, [config])
    train_until(run, checkpoint_step=24, crash_step=48)
    assert train_run(run.path) is None

    rows = read_csv_rows(run.path / "episodes.csv")
    cells = [(row[f"'{COST}"], row["info_success"], row["success"]) for row in rows]
    assert cells == [("6.0", "1.0", "")] * 6
    scalars = read_scalars(run.path)
    assert scalars[f"episode/{COST}"] == [(step, 6) for step in range(12, 73, 12)]
    assert scalars[f"final/{COST}"] == [(72, 6)]
    assert run.summary.eval.info == {COST: 6, "success": 1}
    assert results(tmp_path)[0][f"info.{COST}"] == 6
    assert evaluate(run.path, trust=True, episodes=2)[0][f"info.{COST}"] == 6

    (table,) = conclude([run]).tables
    assert table.title == f"{ENV_ID}, time limit 12"
    table_row = dict(zip(table.columns, table.rows[0], strict=True))
    assert (float(table_row[COST]), float(table_row["success"])) == (6, 1)


def test_colliding_keywords_give_full_csv_rows_with_distinct_columns(tmp_path):
    run = train_in_process(tmp_path, info_keywords=["length", "info_length"], **SETTINGS)
    header, *rows = csv.reader((run.path / "episodes.csv").read_text("utf-8-sig").splitlines())
    assert header[3:] == ["length", "success", "info_info_length", "info_length"]
    assert [row[3:] for row in rows] == [["12", "", "30.0", "40.0"]] * 6
    assert {len(row) for row in rows} == {len(header)}


@given(st.lists(st.from_regex(r"(info_){0,3}(length|step|cost)", fullmatch=True), unique=True))
def test_column_names_are_unique_and_not_reserved(keywords):
    column_names = set(get_column_names(keywords).values())
    assert len(column_names) == len(keywords)
    assert column_names.isdisjoint(RESERVED_NAMES)


@pytest.mark.parametrize(
    ("keyword", "expected_message"),
    [
        ("cost", "'cost' is not in the `info` of an episode's last step, which has '=cost"),
        ("mode", "'mode' must be a finite number, got 'heat'"),
        ("not_finite", "'not_finite' must be a finite number, got nan"),
        (7, "info_keywords: .* keys of `info`"),
    ],
)
def test_train_rejects_invalid_keyword_before_creating_run(tmp_path, keyword, expected_message):
    with pytest.raises(InputError, match=expected_message):
        train(env=ENV_ID, hyperparams={"info_keywords": [keyword]}, log_folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_rl_zoo_monitor_kwargs_set_info_keywords():
    entry = {"policy": "MlpPolicy", "monitor_kwargs": "dict(info_keywords=('cost',))"}
    assert list(rl_zoo.convert_entry(entry, "ppo")["info_keywords"]) == ["cost"]
