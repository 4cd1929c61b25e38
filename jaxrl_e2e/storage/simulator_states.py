"""The states of Python envs that have `get_state` and `set_state`, in a checkpoint."""

import numpy as np

from jaxrl_e2e.backend import cluster
from jaxrl_e2e.core.program_env import Host
from jaxrl_e2e.storage.array_names import Arrays
from jaxrl_e2e.storage.checkpoints import Checkpoint
from jaxrl_e2e.system import usercode
from jaxrl_e2e.system.errors import UsageError
from jaxrl_e2e.system.streams import warn

NAME = "simulators.state"  # [members, envs, length] Each env's JSON, as bytes padded with spaces.


def arrays_of(host: Host, members: int) -> Arrays:
    """Empty if they cannot be saved, as after a step that was cut short. All processes call it."""
    if not host.can_save:
        return {}
    try:
        local = None if host.halted or host.fault else list(host.get_states().items())
    except Exception as error:
        warn(f"The envs' get_state failed, so a resume from here starts new episodes: {error}")
        local = None
    every = cluster.gather(local)
    if None in every:
        return {}
    texts = [text.encode() for _, text in sorted(pair for part in every for pair in part or ())]
    length = max(map(len, texts))
    joined = b"".join(text.ljust(length) for text in texts)
    return {NAME: np.frombuffer(joined, np.uint8).reshape(members, -1, length)}


def restore(host: Host, checkpoint: Checkpoint) -> None:
    if NAME not in checkpoint.arrays or not host.can_save:
        return
    stored = np.asarray(checkpoint.on_host((NAME,))[NAME])
    texts = (row.tobytes().decode() for row in stored.reshape(-1, stored.shape[-1]))
    try:
        host.set_states(dict(enumerate(texts)))
    except Exception as error:
        raise UsageError(
            f"The env's set_state refuses the saved state: {usercode.summarize(error)}. Undo the "
            "change to the env, or take out set_state to start new episodes."
        ) from error
