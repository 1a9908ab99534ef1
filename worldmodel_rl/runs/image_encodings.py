"""Selects how each image in an observation is encoded. A run stores the result."""

import math
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import spaces
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.models.registry import get_model_family
from worldmodel_rl.models.vector_family import VECTOR_FAMILY

FRAMES = "frames"  # Scaled from the declared bounds to uint8.
COMPONENTS = "components"  # Projected onto principal components, which does not depend on the bounds.

_MIN_LARGE_SIDE = 32
_MIN_LARGE_SIZE = 4096
# Cameras of up to 12 bits use their whole range. Wider bounds are usually those of a dtype.
_MAX_FRAME_RANGE = 4096


def select_image_encodings(space: Space[Any], hparams: HParams) -> dict[str, str]:
    """Returns the encoding of each image leaf of `space`, by path. Other leaves are read value by value.

    Raises:
        UserError: If the model requires frames, and `space` cannot be converted to them.
    """
    if not hparams.model_free and get_model_family(hparams.generative_model).needs_images:
        _validate_frame_space(space, hparams.generative_model)
        return {"": FRAMES}
    if spaces.is_image(space):
        if hparams.model_free:
            return {"": FRAMES}
        return {"": COMPONENTS} if len(space.shape or ()) == 4 and _is_large_image(space) else {}
    return {
        path: COMPONENTS
        for path, leaf in spaces.get_leaves(space).items()
        if spaces.is_image(leaf) or _is_large_image(leaf)
    }


def select_format_1_encodings(space: Space[Any], hparams: HParams) -> dict[str, str]:
    """Like `select_image_encodings`, for a run of format 1, which ignored the range of an image's bounds."""
    image_paths = [
        path
        for path, leaf in spaces.get_leaves(space).items()
        if isinstance(leaf, Box)
        and len(leaf.shape) < 4
        and spaces.has_image_shape(leaf)
        and leaf.is_bounded()
    ]
    if "" not in image_paths:
        return dict.fromkeys(image_paths, COMPONENTS)
    uses_frames = hparams.model_free or get_model_family(hparams.generative_model).needs_images
    return {"": FRAMES} if uses_frames else {}


def _is_large_image(space: Space[Any]) -> bool:
    """Returns whether `space` is a grid of values of one unit that has too many to model individually."""
    if not isinstance(space, Box) or math.prod(space.shape) < _MIN_LARGE_SIZE:
        return False
    return sum(side >= _MIN_LARGE_SIDE for side in space.shape) >= 2 and spaces.has_uniform_bounds(space)


def _validate_frame_space(space: Space[Any], model_name: str) -> None:
    if not (isinstance(space, Box) and spaces.has_image_shape(space) and space.is_bounded()):
        raise UserError(
            f"generative_model={model_name} requires image observations, but the env's observation space "
            f"is {space}. Use the set {VECTOR_FAMILY.default_set}."
        )
    if space.high.max().item() - space.low.min().item() > _MAX_FRAME_RANGE:
        raise UserError(
            f"generative_model={model_name} scales the bounds of {space} to 8 bits, which would lose the "
            "images' content. Declare the range that the values use, or use the set "
            f"{VECTOR_FAMILY.default_set}."
        )
