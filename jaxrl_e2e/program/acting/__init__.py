"""Acting in envs: actors choose, steppers step, and `rollout` joins the two."""
