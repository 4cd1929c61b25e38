"""One adapter for each suite of envs, and what several of them share."""
