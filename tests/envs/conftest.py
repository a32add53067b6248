import pytest

from tests.envs.helpers import train_tiny_run


@pytest.fixture(scope="session")
def reference_runs(tmp_path_factory):
    """A run of each trainer on `SliderEnv`, by algorithm."""
    log_directory = tmp_path_factory.mktemp("reference")
    return {algo: train_tiny_run(log_directory, "SliderEnv", algo) for algo in ("ppo", "inhouse")}


@pytest.fixture(autouse=True)
def instance_directory(tmp_path_factory, monkeypatch):
    """The directory in which some environments keep one file per open instance."""
    directory = tmp_path_factory.mktemp("instances")
    monkeypatch.setenv("INSTANCE_DIRECTORY", str(directory))
    return directory
