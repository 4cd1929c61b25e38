"""Pictures of a MuJoCo model, with no screen.

They are drawn in another process, because MuJoCo chooses its OpenGL library when it is imported,
and ends the process if that does not work.
"""

import contextlib
import os
import sys
from typing import Any

import numpy as np

from jaxrl_e2e.system import subprocesses
from jaxrl_e2e.system.errors import UsageError

NO_OPENGL = (
    "MuJoCo cannot draw here. It needs OpenGL: on a machine without a screen, install EGL (on "
    "Debian, libegl1, libgl1 and libgl1-mesa-dri)."
)
_HEIGHT, _WIDTH = 360, 480


def draw(model: Any, poses: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    """One RGB picture for each pose: some fields of `MjData`, such as `qpos`."""
    library = os.environ.get("MUJOCO_GL", "egl" if sys.platform == "linux" else "")
    worker = subprocesses.start(_main, environment={"MUJOCO_GL": library})
    with contextlib.closing(worker):
        worker.send((model, poses))
        try:
            return [worker.receive() for _ in poses]
        except subprocesses.Exited:
            raise UsageError(NO_OPENGL) from None


def _main(parent: subprocesses.Parent) -> None:
    sys.excepthook = lambda _, error, __: print(f"MuJoCo: {error}", file=sys.stderr)
    import mujoco

    model, poses = parent.requests.recv()
    model.vis.quality.shadowsize, model.vis.quality.offsamples = 1024, 2  # Fast enough on a CPU.
    model.vis.global_.offheight, model.vis.global_.offwidth = _HEIGHT, _WIDTH
    data, camera = mujoco.MjData(model), 0 if model.ncam else -1
    with mujoco.Renderer(model, _HEIGHT, _WIDTH) as renderer:
        for pose in poses:
            for name, value in pose.items():
                setattr(data, name, np.nan_to_num(value))
            mujoco.mj_forward(model, data)
            renderer.update_scene(data, camera)
            parent.replies.send(renderer.render())
