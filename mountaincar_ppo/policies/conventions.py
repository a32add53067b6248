"""SB3's constants and parameter names, which the in-house PPO and saved models also use."""

from mountaincar_ppo.config.settings import Settings

# VecNormalize: x ↦ clip((x − mean) / √(variance + VARIANCE_EPSILON), ±CLIP)
CLIP = 10.0
VARIANCE_EPSILON = 1e-8


def get_layer_names(settings: Settings) -> tuple[list[str], list[str]]:
    """Return the names of the actor's and the critic's linear layers in an SB3 `state_dict`.

    >>> get_layer_names(Settings(net_arch=[8, 8]))[0]
    ['mlp_extractor.policy_net.0', 'mlp_extractor.policy_net.2', 'action_net']
    """
    actor = [f"mlp_extractor.policy_net.{2 * k}" for k in range(len(settings.actor_layers))]
    critic = [f"mlp_extractor.value_net.{2 * k}" for k in range(len(settings.critic_layers))]
    return [*actor, "action_net"], [*critic, "value_net"]
