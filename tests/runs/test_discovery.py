"""Creation and discovery of run directories."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from mountaincar_ppo.runs.discovery import create_runs, find_runs
from tests.helpers import create_config


def test_find_runs_returns_symlinked_runs_once(tmp_path):
    log_directory, external = tmp_path / "logs", tmp_path / "external"
    for path in (log_directory / "ppo", external):
        path.mkdir(parents=True)
        (path / "config.yml").touch()
    links = {"best": "ppo", "link_1": external, "link_2": external, "loop": "."}
    for name, target in links.items():
        (log_directory / name).symlink_to(target)
    assert [run.path.name for run in find_runs(log_directory)] == ["ppo", "link_1"]


def test_concurrent_create_runs_returns_unique_paths(tmp_path):
    configs = [create_config()] * 5
    with ThreadPoolExecutor(8) as pool:
        batches = list(pool.map(lambda _: create_runs(tmp_path, configs), range(8)))
    assert len({run.path for batch in batches for run in batch}) == len(find_runs(tmp_path)) == 40


@pytest.mark.parametrize("name", ["..", "../../out", "/abs", "a\\..\\b", ".staging-x", "C:"])
def test_create_runs_stays_inside_log_directory(tmp_path, name):
    config = create_config().model_copy(update={"preset": name, "env": name})
    (run,) = create_runs(tmp_path / "logs", [config])
    assert len(run.path.resolve().relative_to(tmp_path / "logs").parts) == 3
    assert find_runs(tmp_path) == [run]
    assert run.config.preset == name
