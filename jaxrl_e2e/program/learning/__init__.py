"""From a rollout to new weights: minibatches, gradient steps, and their overlap with acting."""
