"""The `Settings` model, and the validation of setting names and values."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from mountaincar_ppo.config.algorithms import ALGORITHMS
from mountaincar_ppo.config.rl_zoo import expand_policy_kwargs
from mountaincar_ppo.config.values import (
    Activation,
    Architecture,
    Arguments,
    ClassSpecs,
    Count,
    Fraction,
    HashableDict,
    ImportPath,
    Integer,
    Keywords,
    NonNegative,
    Normalize,
    Number,
    Positive,
    Schedule,
    ScheduleField,
    SeparateLayers,
    format_value,
)
from mountaincar_ppo.errors import InputError, create_unknown_name_error

# The settings that configure the environment and its wrappers.
ENV_KEYS = (
    "step_penalty",
    "max_episode_steps",
    "timeout_is_terminal",
    "timeout_bonus",
    "env_kwargs",
    "env_wrapper",
    "info_keywords",
)
# The settings that a generic algorithm takes from a preset's top level.
TASK_KEYS = ("n_timesteps", *ENV_KEYS, "callback")
GENERIC_KEYS = (*TASK_KEYS, "normalize", "n_envs", "policy_kwargs", "algo_class")
# A generic algorithm may update after every step, so it logs its updates at this interval.
GENERIC_LOG_INTERVAL = 1000
GENERIC_INTEGER_KEYS = {
    *("buffer_size", "learning_starts", "train_freq", "gradient_steps"),
    *("target_update_interval", "policy_delay", "n_delta", "n_top"),
}
# Names from the article, SB3 and other PPO implementations that fuzzy matching would miss.
# They are used only for suggestions in error messages.
SETTING_ALIASES = {
    **dict.fromkeys(["hidden_dim", "hidden_size", "hidden_sizes"], "net_arch"),
    **dict.fromkeys(["max_timesteps", "total_timesteps"], "n_timesteps"),
    **dict.fromkeys(["clip_eps", "clip_coef", "eps_clip"], "clip_range"),
    **dict.fromkeys(["rollout_steps", "num_steps"], "n_steps"),
    **dict.fromkeys(["lam", "lambda"], "gae_lambda"),
    "lr": "learning_rate",
    "update_epochs": "n_epochs",
    "value_coef": "vf_coef",
    "ortho_init": "init",
}


class Settings(BaseModel):
    """The task settings and hyperparameters of a run.

    The defaults are those of SB3's PPO. docs/settings.md documents each field.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Task
    n_timesteps: Count = 100_000
    max_episode_steps: Count | None = None
    step_penalty: NonNegative = 0.0
    normalize: Normalize = False

    # Custom code
    env_kwargs: Arguments = Field(default_factory=HashableDict)
    env_wrapper: ClassSpecs = ()
    callback: ClassSpecs = ()
    info_keywords: Keywords = ()
    policy_kwargs: Arguments = Field(default_factory=HashableDict)
    algo_class: ImportPath | None = None

    # Policy
    net_arch: Architecture = (64, 64)
    activation_fn: Activation = "tanh"
    init: Literal["sb3", "article", "torch"] = "sb3"
    tanh_mean: bool = False
    rescale_actions: bool = False
    log_std_init: Annotated[Number, Field(ge=-20, le=10)] = 0.0
    use_sde: bool = False
    sde_sample_freq: Annotated[Integer, Field(ge=-1, le=10**12)] = -1

    # Rollouts and updates
    n_envs: Annotated[Integer, Field(ge=1, le=1024)] = 1
    n_steps: Count = 2048
    batch_size: Annotated[Integer, Field(ge=2, le=10**12)] = 64
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    learning_rate: ScheduleField = Schedule(3e-4)
    adam_eps: Positive = 1e-5
    normalize_advantage: bool = True
    target_kl: Positive | None = None

    # PPO loss
    n_epochs: Count = 10
    clip_range: ScheduleField = Schedule(0.2)
    clip_range_vf: ScheduleField | None = None
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    bounds_loss_coef: NonNegative = 0.0
    max_grad_norm: Positive = 0.5

    # TRPO
    cg_max_steps: Count = 15
    cg_damping: NonNegative = 0.1
    n_critic_updates: Count = 10

    # Recurrent PPO
    lstm_hidden_size: Count = 256

    # Options that reproduce the bugs in the article's code
    timeout_is_terminal: bool = False
    timeout_bonus: Number = 0.0
    store_clipped_actions: bool = False

    # Not settings themselves: `create_settings` fills them in.
    algo_kwargs: Arguments = Field(default_factory=HashableDict)
    is_generic: bool = False

    @model_validator(mode="before")
    @classmethod
    def _extract_max_episode_steps(cls, values: Any) -> Any:
        """Move `max_episode_steps` out of `env_kwargs`, where `gym.make` and RL Zoo accept it."""
        if not (isinstance(values, dict) and has_time_limit(values.get("env_kwargs"))):
            return values
        env_kwargs = dict(values["env_kwargs"])
        max_episode_steps = env_kwargs.pop("max_episode_steps")
        return values | {"env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.rollout_size < 2:
            raise ValueError(
                "n_steps * n_envs should be at least 2 to normalize advantages,"
                f" got n_steps={self.n_steps} and n_envs={self.n_envs}"
            )
        if self.timeout_bonus and not self.timeout_is_terminal:
            raise ValueError(
                f"timeout_bonus={self.timeout_bonus:g} requires timeout_is_terminal: true"
            )
        return self

    @property
    def rollout_size(self) -> int:
        """The number of steps in one rollout, over all sub-environments."""
        return GENERIC_LOG_INTERVAL if self.is_generic else self.n_steps * self.n_envs

    @property
    def total_steps(self) -> int:
        """`n_timesteps`, rounded up to a multiple of `rollout_size`."""
        if self.is_generic:
            return self.n_timesteps
        return math.ceil(self.n_timesteps / self.rollout_size) * self.rollout_size

    @property
    def actor_layers(self) -> tuple[int, ...]:
        """The hidden layer sizes of the actor."""
        return self.net_arch.pi if isinstance(self.net_arch, SeparateLayers) else self.net_arch

    @property
    def critic_layers(self) -> tuple[int, ...]:
        """The hidden layer sizes of the critic."""
        return self.net_arch.vf if isinstance(self.net_arch, SeparateLayers) else self.net_arch

    @property
    def normalize_obs(self) -> bool:
        """Whether observations are normalized."""
        return self.normalize in (True, "obs")

    @property
    def normalize_reward(self) -> bool:
        """Whether rewards are normalized."""
        return self.normalize in (True, "reward")

    @property
    def noise_period(self) -> int:
        """The number of steps between two samples of the exploration noise."""
        if not self.use_sde:
            return 1
        return self.sde_sample_freq if self.sde_sample_freq > 0 else self.n_steps

    @classmethod
    def get_integer_keys(cls) -> set[str]:
        """Return the names of the settings that take an integer."""
        int_types = (int, Count | None)
        keys = {key for key, field in cls.model_fields.items() if field.annotation in int_types}
        return keys | GENERIC_INTEGER_KEYS

    def to_dict(self, algo: str) -> dict[str, Any]:
        """Serialize the settings that apply to `algo`, in the format of hyperparams.yml."""
        return self.model_dump(mode="json", include=set(get_setting_keys(algo))) | self.algo_kwargs


SETTING_KEYS = [key for key in Settings.model_fields if key not in ("algo_kwargs", "is_generic")]


def create_settings(values: Mapping[str, Any], algo: str) -> Settings:
    """Validate the settings of one algorithm. This is the inverse of `Settings.to_dict`.

    :param values: The settings, in the format of hyperparams.yml.
    :param algo: The algorithm name.
    :return: The settings, with those that go straight to SB3's constructor in `algo_kwargs`.
    :raises InputError: If a key is unknown, or a value is invalid.
    """
    check_keys(values, algo)
    is_generic = ALGORITHMS[algo].is_generic
    keys = get_setting_keys(algo)
    values = expand_policy_kwargs(values, algo)
    fields = {key: value for key, value in values.items() if key in keys}
    fields["algo_kwargs"] = {key: values[key] for key in sorted(values.keys() - keys)}
    settings = validate_model(Settings, fields | {"is_generic": is_generic})
    if settings.policy_kwargs and ALGORITHMS[algo].is_inhouse:
        raise InputError(
            f"{algo} does not implement policy_kwargs {format_value(settings.policy_kwargs):.200};"
            " use --algo ppo"
        )
    return settings


def has_time_limit(env_kwargs: object) -> bool:
    """Return whether `env_kwargs` is a dict that sets `max_episode_steps`."""
    return isinstance(env_kwargs, dict) and "max_episode_steps" in env_kwargs


def get_setting_keys(algo: str) -> list[str]:
    """Return the names of the settings that apply to `algo`.

    :raises InputError: If `algo` is unknown.
    """
    if algo not in ALGORITHMS:
        raise create_unknown_name_error("algorithm", algo, ALGORITHMS)
    if ALGORITHMS[algo].is_generic:
        return [key for key in SETTING_KEYS if key in GENERIC_KEYS]
    specific_keys = {key for algorithm in ALGORITHMS.values() for key in algorithm.algorithm_keys}
    unsupported_keys = specific_keys - set(ALGORITHMS[algo].algorithm_keys)
    return [key for key in SETTING_KEYS if key not in unsupported_keys]


def check_keys(values: Mapping[str, Any], algo: str) -> None:
    """Check that each key of `values` is a setting of `algo`.

    The keys of a generic algorithm or a custom class are checked later, against its constructor.

    :raises InputError: If a key is unknown, or applies only to other algorithms.
    """
    keys = get_setting_keys(algo)
    if ALGORITHMS[algo].is_generic or (values.get("algo_class") and "algo_class" in keys):
        return
    for key in values:
        if key in ALGORITHMS[algo].extra_keys:
            continue
        if key in SETTING_ALIASES:
            raise InputError(f"unknown setting {key!r}; did you mean {SETTING_ALIASES[key]!r}?")
        if key not in SETTING_KEYS:
            raise create_unknown_name_error("setting", key, SETTING_KEYS)
        if key not in keys:
            algos = [name for name in ALGORITHMS if key in get_setting_keys(name)]
            raise InputError(f"{algo} has no setting {key!r}; it applies to {', '.join(algos)}")


def validate_model[Model: BaseModel](model: type[Model], values: object) -> Model:
    """Validate `values` against a pydantic model.

    :param model: The model class.
    :param values: The field values.
    :return: An instance of `model`.
    :raises InputError: With a one-line message that names the first invalid field and its value.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
        key = ".".join(map(str, details["loc"]))
        if key and details["type"] != "missing":
            message += f", got {details['input']!r:.60}"
        raise InputError(f"{key}: {message}" if key else message) from None
