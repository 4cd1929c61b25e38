"""The compiled part: rollout, learning and statistics over a (member, data) mesh."""
