import pytest

from mountaincar_ppo import InputError, check_article
from tests.helpers import read_csv_rows, read_directory_tree, run_command

pytestmark = pytest.mark.usefixtures("in_process")


def test_article_command_reuses_finished_runs(tmp_path):
    arguments = "article", "--seed", 0, "-n", 1000, "-f", tmp_path
    assert "20 runs, of which 0 are" in run_command("compare", *arguments).stdout
    original_files = read_directory_tree(tmp_path)

    output = run_command("compare", *arguments).stdout

    assert "20 runs, of which 20 are" in output
    output_rows = [line.split() for line in output.splitlines()]
    assert ["listing", "0", "0", "3"] in output_rows
    assert ["default", "0", "0", "15"] in output_rows
    assert read_directory_tree(tmp_path) == original_files
    csv_rows = read_csv_rows(tmp_path / "article/report/verdicts.csv")
    assert [row["Verdict"] for row in csv_rows] == ["inconclusive"] * 18


def test_selected_claims_train_only_required_variants(tmp_path):
    report = check_article(seed=0, claim=[10, 6], n_timesteps=1, log_folder=tmp_path, jobs=1)

    variants = {row["variant"] for row in read_csv_rows(tmp_path / "article/report/runs.csv")}
    assert variants == {"default", "normalize_reward", "timeout_bonus"}
    assert len(list(tmp_path.rglob("summary.json"))) == 3
    assert "with In-house PPO" in report.notes[0]
    evidence = {row[0]: row[-1] for row in report.tables[0].rows}
    assert list(evidence) == ["6", "10"]
    assert evidence["6"].startswith("Final return with observations not normalized, minus that")
    assert "_" not in evidence["6"] + evidence["10"]  # labels instead of identifiers


def test_unknown_claim_is_rejected_before_creating_log_directory(tmp_path):
    with pytest.raises(InputError, match="claim must be between 1 and 18, got 19"):
        check_article(claim=19, log_folder=tmp_path / "logs")
    assert not (tmp_path / "logs").exists()
