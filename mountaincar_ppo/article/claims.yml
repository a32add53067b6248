# The variants and criteria of `compare.py article`. Verdicts are computed from the runs.
#
# A criterion bounds the mean over seeds of a metric (see `METRICS` in claims.py), or its difference
# from `baseline_variant`. A claim holds if every confidence interval is within its bounds, does not
# hold if any is entirely outside, and is inconclusive otherwise. The intervals are
# Bonferroni-corrected for 95% simultaneous coverage.
#
# The `criteria` were fixed before any run. The `exploratory_criteria` were chosen afterwards, so
# they are reported but do not affect the verdict.
#
# Where the article gives no number, these thresholds apply:
#   better or worse       1 point of final return
#   faster or slower      2,000 steps to a mean return of 70
#   more or less stable   2 points of maximum drawdown (`relapse`)
#   fails or stalls       a success rate of at most 0.5

# PPO does not learn with the preset `article`, so the ablations override `default`. `label` names a
# variant in the report, and `budget_multiplier` scales the article's `n_timesteps`.
variants:
  listing: {label: the article's code, preset: listing}
  timeouts_fixed:
    label: the article's code with truncation fixed
    preset: listing
    overrides: {timeout_is_terminal: false}
  article: {label: the article's settings, preset: article}
  normalize_obs: {label: only observations normalized, overrides: {normalize: obs}}
  normalize_reward: {label: observations not normalized, overrides: {normalize: reward}}
  default: {label: default}
  penalty_0: {label: no step penalty, overrides: {step_penalty: 0}}
  penalty_0.2: {label: step penalty 0.2, overrides: {step_penalty: 0.2}}
  penalty_0.5: {label: step penalty 0.5, overrides: {step_penalty: 0.5}}
  lr_1e-3_epochs_30:
    label: learning rate 1e-3 and 30 epochs
    overrides: {learning_rate: 1e-3, n_epochs: 30}
  timeout_bonus:
    label: a reward of 100 on truncation
    overrides: {timeout_is_terminal: true, timeout_bonus: 100}
  torch_init: {label: PyTorch's default init, overrides: {init: torch}}
  limit_200: {label: a 200-step time limit, overrides: {max_episode_steps: 200}}
  long: {label: default, budget_multiplier: 2}
  long_clip_0.1: {label: clip 0.1, budget_multiplier: 2, overrides: {clip_range: 0.1}}
  long_clip_0.3: {label: clip 0.3, budget_multiplier: 2, overrides: {clip_range: 0.3}}
  long_epochs_5: {label: 5 epochs, budget_multiplier: 2, overrides: {n_epochs: 5}}
  long_epochs_20: {label: 20 epochs, budget_multiplier: 2, overrides: {n_epochs: 20}}
  long_lr_1e-3: {label: learning rate 1e-3, budget_multiplier: 2, overrides: {learning_rate: 1e-3}}
  long_width_256: {label: width 256, budget_multiplier: 2, overrides: {net_arch: [256, 256]}}

# From the article's code to `default`, one change at a time.
ablation_sequence:
  listing: the listing as printed
  timeouts_fixed: and truncations bootstrap
  article: and actions are stored unclipped
  normalize_obs: and observations are normalized
  default: and rewards are normalized

claims:
  - text: The raw reward is 0 on every step but the one that reaches the goal
    criteria:
      - {metric: raw_return_without_goal, variant: listing, at_least: -0.01, at_most: 0.01}
  - text: Early episodes return −150 to −300
    criteria:
      - {metric: early_return, variant: listing, at_least: -300, at_most: -150}
  - text: The listing learns as printed, and is stable after 20,000 to 30,000 steps
    criteria:
      - {metric: success, variant: listing, at_least: 0.9}
      - {metric: steps_to_70, variant: listing, at_most: 30_000}
  - text: Once stable, nearly every episode reaches the goal within 100 steps, and returns 70 to 95
    criteria:
      - {metric: late_share_within_100, variant: default, at_least: 0.9}
      - {metric: late_return, variant: default, at_least: 70, at_most: 95}
  - text: Late returns come close to 100
    criteria:
      - {metric: late_return, variant: default, at_least: 95}
  - text: Observations need no normalization
    criteria:
      - {metric: score, variant: normalize_reward, baseline_variant: default, at_least: -1}
  - text: Without the penalty, learning starts badly and the car ends up taking about 160 steps
    criteria:
      - {metric: steps_to_70, variant: penalty_0, baseline_variant: default, at_least: 2_000}
      - {metric: length, variant: penalty_0, at_least: 140, at_most: 180}
  - text: A penalty of 0.1 to 0.2 is best, and 0.5 fails
    criteria:
      - {metric: score, variant: default, baseline_variant: penalty_0, at_least: 0}
      - {metric: score, variant: penalty_0.2, baseline_variant: penalty_0.5, at_least: 1}
      - {metric: success, variant: penalty_0.5, at_most: 0.5}
  - text: A learning rate of 1e-3 with 30 epochs learns nothing in 100,000 steps
    criteria:
      - {metric: success, variant: lr_1e-3_epochs_30, at_most: 0.5}
  - text: Giving the goal's reward of 100 on truncation teaches the car to wait
    criteria:
      - {metric: success, variant: timeout_bonus, at_most: 0.5}
    exploratory_criteria:
      - {metric: ruined, variant: timeout_bonus}
      - {metric: ruined, variant: default}
  - text: Orthogonal init stabilizes early training
    criteria:
      - {metric: early_relapse, variant: default, baseline_variant: torch_init, at_most: -2}
  - text: A 200-step time limit leads to shorter episodes
    criteria:
      - {metric: length, variant: limit_200, baseline_variant: default, at_most: -2}
  - text: Clip 0.1 is more stable and slower
    criteria:
      - {metric: relapse, variant: long_clip_0.1, baseline_variant: long, at_most: -2}
      - {metric: steps_to_70, variant: long_clip_0.1, baseline_variant: long, at_least: 2_000}
    exploratory_criteria:
      - {metric: relapse_after_70, variant: long_clip_0.1, baseline_variant: long}
  - text: Clip 0.3 is faster early, with occasional drops in return
    criteria:
      - {metric: steps_to_70, variant: long_clip_0.3, baseline_variant: long, at_most: -2_000}
      - {metric: relapse, variant: long_clip_0.3, baseline_variant: long, at_least: 2}
    exploratory_criteria:
      - {metric: relapse_after_70, variant: long_clip_0.3, baseline_variant: long}
  - text: 5 epochs is a little slower and more stable
    criteria:
      - {metric: steps_to_70, variant: long_epochs_5, baseline_variant: long, at_least: 2_000}
      - {metric: relapse, variant: long_epochs_5, baseline_variant: long, at_most: -2}
    exploratory_criteria:
      - {metric: relapse_after_70, variant: long_epochs_5, baseline_variant: long}
  - text: 20 epochs overfits and oscillates
    criteria:
      - {metric: score, variant: long_epochs_20, baseline_variant: long, at_most: -1}
      - {metric: relapse, variant: long_epochs_20, baseline_variant: long, at_least: 2}
    exploratory_criteria:
      - {metric: relapse_after_70, variant: long_epochs_20, baseline_variant: long}
  - text: A learning rate of 1e-3 diverges or stalls
    criteria:
      - {metric: success, variant: long_lr_1e-3, at_most: 0.5}
  - text: Width 256 gains little and runs slower
    criteria:
      - {metric: score, variant: long_width_256, baseline_variant: long, at_most: 1}
      - {metric: seconds, variant: long_width_256, baseline_variant: long, at_least: 0}
