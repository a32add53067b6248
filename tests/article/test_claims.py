import numpy as np
import pytest

from mountaincar_ppo import train
from mountaincar_ppo.article.claims import METRICS, Claim, compute_metrics, load_claim_suite
from mountaincar_ppo.runs.run import Run


def test_claims_reference_defined_variants_and_metrics():
    suite = load_claim_suite()
    assert len(suite.claims) == 18
    criteria = [criterion for claim in suite.claims for criterion in claim.all_criteria]
    assert {criterion.metric for criterion in criteria} <= set(METRICS)
    variant_names = {name for criterion in criteria for name in criterion.variant_names}
    assert variant_names | set(suite.ablation_sequence) == set(suite.variants)


@pytest.mark.parametrize(
    ("lower_bounds", "n_seeds", "expected_outcome"),
    [
        ([2], 20, "holds"),
        ([2, 4], 20, "does not hold"),
        ([2, 3], 20, "inconclusive"),
        ([3, 4], 20, "does not hold"),
        ([2], 3, "inconclusive"),
    ],
)
def test_confidence_intervals_determine_outcome(lower_bounds, n_seeds, expected_outcome):
    metrics = {
        name: [{"score": mean + offset} for offset in np.linspace(-1, 1, n_seeds)]
        for name, mean in (("a", 5), ("b", 2))
    }
    criteria = [
        {"metric": "score", "variant": "a", "baseline_variant": "b", "at_least": bound}
        for bound in lower_bounds
    ]
    outcome, _ = Claim(text="a beats b", criteria=criteria).evaluate_criteria(metrics, 0.95)
    assert outcome == expected_outcome


def test_outcome_uses_bonferroni_level_and_ignores_exploratory_criteria():
    # The mean is 2.4 standard errors above the bound: significant only without the correction.
    offsets = np.linspace(-1, 1, 40)
    mean = 2.4 * offsets.std() / 40**0.5
    metrics = {"a": [{"score": mean + offset} for offset in offsets]}
    criterion = {"metric": "score", "variant": "a"}
    claim = Claim(
        text="",
        criteria=[criterion | {"at_least": 0}],
        exploratory_criteria=[criterion | {"at_least": 9}],
    )
    confidence = load_claim_suite().confidence
    assert confidence == pytest.approx(1 - 0.05 / 28)
    assert claim.evaluate_criteria(metrics, 0.95)[0] == "holds"
    assert claim.evaluate_criteria(metrics, confidence)[0] == "inconclusive"


def test_metrics_use_article_task_instead_of_training_reward(tmp_path):
    training_reward = {"step_penalty": 0.5, "timeout_is_terminal": True, "timeout_bonus": 100}
    zero_action_policy = {"log_std_init": -20, "init": "sb3", "learning_rate": 1e-9}
    (run_directory,) = train(
        "inhouse",
        n_timesteps=4096,
        hyperparams=training_reward | zero_action_policy,
        log_folder=tmp_path,
    )
    metrics = compute_metrics(Run(run_directory))
    assert (metrics["score"], metrics["early_return"]) == pytest.approx((-30, -30), abs=0.05)
    assert (metrics["success"], metrics["steps_to_70"]) == (0, 4096)
