"""What every layer above speaks of: spaces, settings, and the types of envs and agents."""
