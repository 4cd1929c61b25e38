"""Which parts of an observation are images, and how they are laid out and scaled."""

import numpy as np

from jaxrl_e2e.core import spaces
from jaxrl_e2e.core.spaces import AnyArray, Leaf


def image_axes(space: Leaf) -> tuple[int, ...]:
    """The axes of an image's height and width; the others are channels. Empty for other spaces."""
    if not isinstance(space, spaces.Box) or space.in_set or not 2 <= len(shape := space.shape) <= 4:
        return ()
    if len(shape) == 4:  # A stack of colour frames, in any order of axes.
        first = max((1, 2, 0), key=lambda axis: min(shape[axis : axis + 2]))
    else:  # The channels are the shorter of the outer axes, unless the first two form a square.
        first = int(len(shape) == 3 and shape[0] < shape[2] and shape[0] != shape[1])
    return first, first + 1


def image_side(space: Leaf) -> int:
    """The shorter side of an image; 0 for other spaces."""
    return min((space.shape[axis] for axis in image_axes(space)), default=0)


def channels_last(space: Leaf, x: AnyArray) -> AnyArray:
    """A batch of images as [batch, height, width, channels]."""
    pixels = [1 + axis for axis in image_axes(space)]
    x = x.transpose(0, *pixels, *(axis for axis in range(1, x.ndim) if axis not in pixels))
    return x.reshape(*x.shape[:3], -1)


def is_image(space: Leaf) -> bool:
    """Three or four axes, or two with the values of bytes."""
    has_byte_range = bool((space.low == 0).all() and (space.high == 255).all())
    return image_side(space) >= 5 and (
        len(space.shape) > 2 or space.dtype == "uint8" or has_byte_range
    )


def input_divisor(space: Leaf, scale_float_images: bool = True) -> float:
    """What brings bytes, and images in any dtype, to [0, 1] when there is no normaliser."""
    high = space.high.max(initial=1)
    if space.stored_dtype == np.uint8:
        return float(min(high, 255))
    if isinstance(space, spaces.Discrete) or not scale_float_images:
        return 1.0
    if space.low.any() or not space.bounded.all():
        return 1.0
    return float(high) if (space.high == 255).all() or (high > 255 and is_image(space)) else 1.0
