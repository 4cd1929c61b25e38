"""Pixels from the Matplotlib figures that some envs draw. Only a video imports this."""

import logging
from typing import Any

import matplotlib
import numpy as np
from matplotlib import animation, pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

SIDE = 480  # Of a figure's longer edge, in pixels.
matplotlib.use("Agg")
logging.getLogger("matplotlib").setLevel(logging.ERROR)


def _pixels(figure: Figure) -> np.ndarray:
    figure.set_dpi(SIDE / max(figure.get_size_inches()))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())


def of_drawing(drawn: Any) -> np.ndarray:
    """`drawn` is an array of pixels, a figure, axes, or a tuple that begins with one."""
    drawn = drawn[0] if isinstance(drawn, tuple) else drawn
    if not hasattr(drawn, "figure"):
        return np.asarray(drawn)
    pixels = _pixels(drawn.figure)
    pyplot.close(drawn.figure)
    return pixels


def of_animation(movie: animation.Animation) -> list[np.ndarray]:
    frames = []

    class FrameCollector(animation.AbstractMovieWriter):
        def setup(self, fig: Figure, outfile: object, dpi: float | None = None) -> None:
            self.fig = fig

        def grab_frame(self, **_: object) -> None:
            frames.append(_pixels(self.fig))

        def finish(self) -> None:
            pyplot.close(self.fig)

    movie.save("", writer=FrameCollector())
    return frames
