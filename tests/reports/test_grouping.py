import re

from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.run_warnings import list_group_warnings
from mountaincar_ppo.runs.discovery import find_runs
from tests.helpers import (
    copy_run_with_overrides,
)


def test_newest_run_of_seed_is_used_with_warnings(trained_runs, tmp_path):
    source = trained_runs["inhouse"]
    copy_run_with_overrides(source, tmp_path / "z_stale", 5)
    copy_run_with_overrides(source, tmp_path / "old", 7, seed=99, versions={"numpy": "1.0"})
    newest = copy_run_with_overrides(source, tmp_path / "a", 6)
    next(newest.glob("events.*")).rename(newest / "events.out.tfevents.9999999999.000000")

    (group,) = group_runs(find_runs(tmp_path))

    assert sorted(group.returns) == [6, 7]
    seed_warning, version_warning = list_group_warnings([group])
    assert re.search(r"different result: \S+z_stale", seed_warning)
    assert "numpy 1.0 and" in version_warning
