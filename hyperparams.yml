# Environment id, then preset, then settings. docs/settings.md explains every key.
# `<<: *name` inherits from the preset marked `&name`.

MountainCarContinuous-v0:
  # The article's values, network and init, with truncation and stored actions handled correctly.
  # It does not learn: the policy converges to zero force.
  article: &article
    n_timesteps: 100_000      # rounds up to 49 rollouts, 100,352 steps
    max_episode_steps: 300    # registered: 999
    step_penalty: 0.1         # on every step that does not reach the goal
    normalize: false          # the article claims that none is needed
    net_arch: [128, 128]      # tanh layers; the actor and the critic share none
    init: article             # orthogonal, gain √2 on every layer, both heads included
    tanh_mean: true           # the mean is squashed; the sample is clipped
    log_std_init: 0           # σ starts at 1
    n_envs: 1
    n_steps: 2048
    batch_size: 2048          # the whole rollout: no minibatches
    n_epochs: 10
    gamma: 0.99
    gae_lambda: 0.95
    clip_range: 0.2
    ent_coef: 0.01            # SB3's default is 0
    vf_coef: 0.5
    max_grad_norm: 0.5        # one clip over both networks
    learning_rate: 3e-4
    adam_eps: 1e-8            # torch's default; SB3's is 1e-5

  # The article's code as printed, with both of its bugs. It does not learn either.
  listing:
    <<: *article
    timeout_is_terminal: true     # no bootstrap, and no penalty on that step
    store_clipped_actions: true   # with the log-probability of the unclipped action

  # The smallest change found that learns.
  default:
    <<: *article
    normalize: true           # velocity spans ±0.07, too small an input for an untrained network

    # For --algo trpo and --algo ppo_lstm, which the article does not cover. They explore with gSDE.
    trpo: &trpo
      <<: &smooth_exploration
        net_arch: [32, 32]
        init: sb3
        tanh_mean: false
        use_sde: true
        sde_sample_freq: 64
        log_std_init: -0.75
        gamma: 0.9999
        gae_lambda: 0.97
      n_envs: 8               # in SB3, a step of eight sub-environments costs little more than one
      n_steps: 256
      batch_size: 256         # for the critic; the actor always takes the whole rollout
      learning_rate: 1e-3     # likewise for the critic; sb3-contrib's default
    ppo_lstm: &ppo_lstm
      <<: *smooth_exploration
      lstm_hidden_size: 16    # the task needs no memory
      n_envs: 16              # many short sequences, because the LSTM is unrolled step by step
      n_steps: 64
      batch_size: 512
      n_epochs: 8
      clip_range: 0.2
      ent_coef: 0
      learning_rate: lin_3e-3
    # Any other algorithm takes only the task from above, and its constructor's arguments from here.
    # These are RL Zoo's values, with fewer and larger gradient steps.
    sac:
      n_timesteps: 30_000
      learning_starts: 0
      buffer_size: 50_000
      train_freq: 32
      gradient_steps: 8       # RL Zoo: 32, on minibatches of 512
      learning_rate: 1.5e-3   # RL Zoo: 3e-4
      gamma: 0.9999
      tau: 0.04               # RL Zoo: 0.01
      ent_coef: 0.1
      use_sde: true
      policy_kwargs: {net_arch: [64, 64], log_std_init: -3.67}

  # The highest final return found for the article's task. Unlisted keys are SB3's defaults.
  tuned: &tuned
    n_timesteps: 99_840       # the most whole rollouts within the article's 100,000
    max_episode_steps: 300
    step_penalty: 0.1
    normalize: true
    net_arch: [32, 32, 32]    # the optimal action switches between -1 and 1 along a curve
    init: torch               # small initial weights, so that the initial mean is near 0
    use_sde: true             # correlated noise builds momentum; white noise averages out
    sde_sample_freq: 32       # about one swing
    log_std_init: 0.3         # with less noise, some seeds never reach the goal
    bounds_loss_coef: 0.3     # a mean far outside the action bounds does not move back
    n_steps: 768              # about ten episodes; with fewer, some seeds keep a slow trajectory
    batch_size: 64
    n_epochs: 30
    clip_range: 0.08          # many gradient steps on few episodes need a small range
    gamma: 0.99999            # evaluation is undiscounted; 0.99 trades control cost for speed
    gae_lambda: 0.9           # bootstrap more, since few episodes give high-variance returns
    learning_rate: lin_2e-3   # linear schedule to 0, so that the policy converges
    adam_eps: 0.011           # keeps Adam from scaling a small gradient up to a full step
    vf_coef: 27               # keeps the critic's gradient large relative to adam_eps
    max_grad_norm: 9

    # The optimizer settings above are tuned only for ppo and inhouse.
    trpo: {<<: *trpo, target_kl: 0.01, adam_eps: 1e-5}
    ppo_lstm: {<<: *ppo_lstm, target_kl: null, adam_eps: 1e-5, vf_coef: 0.5, max_grad_norm: 0.5}

  # Learns in fewer steps than `tuned`, but some seeds have a lower final return.
  quick:
    <<: *tuned
    net_arch: {pi: [32, 32, 32, 32], vf: [32, 32, 32]}
    bounds_loss_coef: 0.03
    n_steps: 240              # short rollouts and many epochs learn quickly from the first successes
    batch_size: 80
    n_epochs: 42
    clip_range: 0.06
    target_kl: 0.16
    gae_lambda: 0.885

  # The best found for the environment as registered, with no step penalty. Found by --optimize.
  unshaped:
    n_timesteps: 499_712      # the most whole rollouts within 500,000
    max_episode_steps: 999
    step_penalty: 0
    normalize: true
    net_arch: [32, 32]
    use_sde: true
    sde_sample_freq: 64
    log_std_init: -1.77       # the optimal actions are small, and more noise would dominate them
    n_envs: 8                 # episodes are long: this gives each update several
    n_steps: 1024
    batch_size: 128
    n_epochs: 19
    gamma: 0.999996           # just enough discounting to reach the goal before truncation
    gae_lambda: 0.9978        # differences in control cost are too small for the critic to resolve
    clip_range: 0.1
    learning_rate: lin_3.4e-3
    adam_eps: 7.8e-3          # as in `tuned`
    vf_coef: 2.5

Pendulum-v1:
  default:
    n_timesteps: 98_304       # within RL Zoo's 100,000
    normalize: reward         # observation statistics drift once it balances, and degrade the policy
    n_envs: 4
    n_steps: 512
    gamma: 0.95               # a swing-up takes a few dozen steps
    learning_rate: lin_2e-3

LunarLanderContinuous-v3:     # needs the box2d extra
  default:
    n_timesteps: 999_424      # within RL Zoo's 1,000,000
    normalize: reward
    activation_fn: relu
    tanh_mean: true
    log_std_init: -0.5
    n_envs: 16                # RL Zoo's value
    n_steps: 512
    batch_size: 256
    gamma: 0.995              # the landing bonus comes after about 200 steps
    gae_lambda: 0.97
    ent_coef: 0.004           # lower values give hard landings; with higher ones it never stops
    learning_rate: lin_2e-3

BipedalWalker-v3:             # needs the box2d extra
  default:
    n_timesteps: 1_998_848    # RL Zoo uses 5,000,000
    normalize: true           # 24 inputs on different scales
    n_envs: 8
    n_steps: 512
    batch_size: 128
    gamma: 0.99               # with a longer horizon, the fall penalty can favor a slow gait
    log_std_init: -0.5        # σ = 0.6; torque costs reward
    ent_coef: 0.002           # maintains exploration of other gaits
    learning_rate: lin_6e-4

CartPole-v1:
  # RL Zoo's settings, with a smaller network and smaller minibatches.
  default:
    n_timesteps: 99_840       # the most whole rollouts within RL Zoo's 100,000
    net_arch: [32, 32]
    n_envs: 8
    n_steps: 32
    batch_size: 64            # RL Zoo: 256, with 20 epochs
    n_epochs: 8
    gamma: 0.98
    gae_lambda: 0.8
    learning_rate: lin_1e-3   # both decay to 0, so that the policy converges
    clip_range: lin_0.2

MountainCar-v0:
  # RL Zoo's settings, with longer rollouts, an entropy bonus and a higher learning rate.
  default:
    n_timesteps: 299_008      # the most whole rollouts within 300,000; RL Zoo: 1,000,000
    normalize: true           # velocity spans only ±0.07
    net_arch: [32, 32]
    n_envs: 16
    n_steps: 64
    batch_size: 128
    n_epochs: 10
    gamma: 0.99
    gae_lambda: 0.95
    ent_coef: 0.01
    learning_rate: lin_3e-3
