"""PPO scripts in five styles. Each is correct unless its arguments name bugs to inject."""
