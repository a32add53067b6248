"""The warning about an environment that changes during training."""

from tests.envs.helpers import train_tiny_run


def test_curriculum_warns_that_evaluation_uses_first_level(tmp_path):
    run = train_tiny_run(tmp_path, "CurriculumEnv", max_episode_steps=2)
    assert "its last training episodes returned -1600" in run.read_notes()[0]
