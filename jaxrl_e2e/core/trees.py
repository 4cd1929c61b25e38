"""The kinds of pytree that agents, networks and policies pass around.

Where the env or the user's agent decides a tree's structure, its alias only names it.
"""

from typing import Any, TypeAlias

Params: TypeAlias = dict[str, Any]  # A network's weights, by the name of their top-level group.
Observation: TypeAlias = Any  # An array, or dicts and tuples of them, as the space has it.
EnvAction: TypeAlias = Any  # An action as the env takes it: an array, or a dict or tuple of them.
ActionMask: TypeAlias = Any  # Booleans for all choices, or a dict or tuple of those for each.
Memory: TypeAlias = Any  # What a recurrent network carries from step to step, or None.
Noise: TypeAlias = Any  # The random numbers from `Agent.noise`.
Record: TypeAlias = Any  # What `Agent.act` keeps of a step, for `prepare`.
Samples: TypeAlias = Any  # An agent's named tuple of arrays [T, N, ...], with a field `valid`.
AgentState: TypeAlias = Any  # From `Agent.init_state`. It changes once per rollout.
Target: TypeAlias = Any  # From `Agent.init_target`. It changes with each gradient step.
ReplayBuffer: TypeAlias = Any  # From `Agent.init_replay`: arrays [rows, N, ...], or None.
