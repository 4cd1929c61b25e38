"""One episode as a GIF or an MP4, from the env's renderer or else its image observations."""

import dataclasses
import math
import os
from pathlib import Path

import jax
import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.trees import index_tree
from jaxrl_e2e.core.types import EnvState, Observation
from jaxrl_e2e.envs.wrappers import StandardEnv
from jaxrl_e2e.evaluation import episodes
from jaxrl_e2e.evaluation.trained import Trained
from jaxrl_e2e.networks.images import channels_last, image_axes, image_side
from jaxrl_e2e.program.acting.blocks import BLOCK
from jaxrl_e2e.storage import directory, files
from jaxrl_e2e.system.errors import UsageError, require

SIDE = 320  # Smaller pictures are enlarged towards this.
# For images whose channels are kinds of object, as MinAtar's are.
_COLOURS = np.array(
    [[86, 180, 233], [230, 159, 0], [0, 158, 115], [240, 228, 66], [204, 121, 167], [213, 94, 0]]
    + [[0, 114, 178], [255, 255, 255], [153, 153, 153], [148, 103, 189]]
)


def check(name: str) -> Path:
    path = directory.check_output("video", name, (".gif", ".mp4"), strict=True)
    require("imageio_ffmpeg" if path.suffix.lower() == ".mp4" else "PIL.Image", "report")
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # pygame needs no screen to draw.
        os.environ.setdefault(driver, "dummy")
    return path


def record(
    env: StandardEnv, run: Trained, member: int, rules: episodes.Rules, seed: int, path: Path
) -> None:
    """The member's first episode of an evaluation with this seed."""
    states: list[EnvState] = []
    observations: list[Observation] = []

    def watch(of_env: EnvState, seen: Observation) -> None:
        states.extend(index_tree(of_env, (step, 0)) for step in range(BLOCK))
        observations.extend(index_tree(seen, (step, 0)) for step in range(BLOCK))

    env.host.start_recording()
    player = episodes.Player(env, run.all_teams, dataclasses.replace(rules, watch=watch))
    played = player.play(index_tree(run.lineup, [member]), episodes=1, seed=seed)
    length = min(int(played.lengths[0, 0]) + 1, len(states))
    frames = env.frames(states[:length]) or from_observations(env.scored, observations[:length])
    rate = env.frame_rate or (10 if len(frames[0]) < 32 else 30)  # Grid games are slower.
    write = _write_mp4 if path.suffix.lower() == ".mp4" else _write_gif
    with files.output("video", path) as partial:
        write(frames[:length], rate, partial)
    ending = f", cut at {rules.max_steps:,} steps" if played.cut[0, 0] else ""
    who = f"member {member}{' against itself' if env.has_turns else ''}"
    print(f"{path}: {who}, {length} frames, return {played.returns[0, 0]:.6g}{ending}\n")


def from_observations(env: StandardEnv, observations: list[Observation]) -> list[np.ndarray]:
    parts = spaces.leaves(env.observation_space)
    largest = max(range(len(parts)), key=lambda i: image_side(parts[i]))
    space = parts[largest]
    if image_side(space) < 3 or not isinstance(space, spaces.Box):
        raise UsageError(
            "--video needs an env with a renderer or with images as observations. For gymnax's "
            "classic control, play Gymnasium's version: --env=gymnasium/CartPole-v1, for example."
        )
    x = np.array([jax.tree.leaves(one)[largest][0] for one in observations], np.float32)
    x = channels_last(space, x)
    if len(space.shape) == 4:  # Of a stack of colour frames, the newest.
        sizes = np.delete(space.shape, image_axes(space))
        stack = 3 if sizes[1] in (1, 3) else 4
        x = x.reshape(*x.shape[:3], *sizes).take(-1, stack)
    low, high = (space.low.min(), space.high.max()) if space.bounded.all() else (x.min(), x.max())
    x = np.clip((x - low) / max(high - low, 1e-9), 0, 1)
    if x.shape[-1] > 1 and np.isin(x, (0, 1)).all():  # The last object on a cell covers the rest.
        top = (x * np.arange(1, x.shape[-1] + 1)).max(-1).astype(int)
        return list(
            np.where(top[..., None] > 0, _COLOURS[(top - 1) % len(_COLOURS)], 16).astype("u1")
        )
    x = x if x.shape[-1] == 3 else x[..., -1:].repeat(3, -1)  # Of a stack, the newest frame.
    return list(np.rint(255 * x).astype(np.uint8))


def _enlarged(frame: np.ndarray) -> np.ndarray:
    """RGB with even sides, which H.264 needs."""
    times = max(SIDE // min(frame.shape[:2]), 1)
    frame = np.asarray(frame, np.uint8)[..., :3].repeat(times, 0).repeat(times, 1)
    return np.pad(frame, [(0, side % 2) for side in frame.shape[:2]] + [(0, 0)], "edge")


def _write_gif(frames: list[np.ndarray], rate: float, path: Path) -> None:
    pictures = map(require("PIL.Image", "report").fromarray, map(_enlarged, frames))
    delay = max(math.ceil(100 / rate), 2) * 10  # Browsers slow down anything under 20 ms.
    next(pictures).save(path, "GIF", save_all=True, append_images=pictures, duration=delay, loop=0)


def _write_mp4(frames: list[np.ndarray], rate: float, path: Path) -> None:
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # Else it forks under JAX.
    writer = require("imageio_ffmpeg", "report").write_frames(
        str(path),
        _enlarged(frames[0]).shape[1::-1],
        fps=rate,
        macro_block_size=2,
        output_params=["-f", "mp4"],
    )
    writer.send(None)
    for frame in frames:
        writer.send(_enlarged(frame))
    writer.close()
