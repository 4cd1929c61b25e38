"""What agents are built from: return estimators, the replay buffer, and networks."""
