"""Utilities for Gymnasium spaces: traversal, validation, image detection and JSON serialization."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from worldmodel_rl.core import text
from worldmodel_rl.core.errors import UserError

MIN_FRAME_SIDE = 8
MAX_CHANNELS = 16
_MIN_MATRIX_IMAGE_SIDE = 16
MAX_DISCRETE = 10_000
MAX_FINITE_BOUND = 1e8  # Larger bounds, such as the float32 maximum, are treated as infinite.
ACTION_MASK = "action_mask"  # The observation key that marks the allowed discrete action values.


def get_leaves(space: Space[Any], path: str = "") -> dict[str, Space[Any]]:
    """Returns the leaves of `space` in `tf.nest.flatten` order, keyed by `path` plus e.g. "/arm/0"."""
    if not is_nested(space):
        return {path: space}
    leaves: dict[str, Space[Any]] = {}
    for key, child in _get_children(space).items():
        leaves |= get_leaves(child, join_path(path, key))
    return leaves


def join_path(path: str, key: object) -> str:
    """Appends `key` to `path`, escaping slashes in `key`."""
    return f"{path}/{str(key).replace('/', '%2F')}"


def is_nested(space: Space[Any]) -> bool:
    """Returns whether the values of `space` are dicts or tuples."""
    return space.shape is None and isinstance(space, Dict | Tuple)


def has_action_mask(space: Space[Any]) -> bool:
    """Returns whether the observation `space` includes an action mask."""
    return isinstance(space, Dict) and ACTION_MASK in space.spaces


def flatten_value(space: Space[Any], value: Any, name: str = "The value") -> list[Any]:
    """Returns the entry of `value` for each leaf of `space`. Errors refer to `value` as `name`."""
    if not is_nested(space):
        return [value]
    children = _get_children(space)
    if isinstance(space, Dict) and not (isinstance(value, Mapping) and value.keys() == children.keys()):
        actual = sorted(value) if isinstance(value, Mapping) else type(value).__name__
        raise UserError(f"{name} must be a dict with the keys {list(children)}, got {actual}.")
    if isinstance(space, Tuple) and not (isinstance(value, Sized) and len(value) == len(children)):
        raise UserError(f"{name} must be a tuple of length {len(children)}, got {value!r}.")
    leaf_values = []
    for key, child in children.items():
        leaf_values += flatten_value(child, value[key], join_path(name, key))
    return leaf_values


def unflatten_value(space: Space[Any], leaf_values: Iterable[Any]) -> Any:
    """Packs `leaf_values` into the structure of `space`. This is the inverse of `flatten_value`."""
    leaf_values = iter(leaf_values)
    if not is_nested(space):
        return next(leaf_values)
    value = {key: unflatten_value(child, leaf_values) for key, child in _get_children(space).items()}
    return value if isinstance(space, Dict) else tuple(value.values())


def map_leaves(function: Callable[..., Any], space: Space[Any], *values: Any) -> Any:
    """Returns `function(leaf, *entries of values)` for each leaf, in the structure of `space`."""
    leaf_values = (flatten_value(space, value) for value in values)
    return unflatten_value(space, map(function, get_leaves(space).values(), *leaf_values, strict=True))


def get_discrete_ranges(leaf: Space[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the size of each discrete column of `leaf`. Both are empty for a Box."""
    if isinstance(leaf, Discrete | MultiDiscrete):
        sizes = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
        return np.ravel(leaf.start).astype(np.int64), np.ravel(sizes).astype(np.int64)
    column_count = math.prod(leaf.shape) if isinstance(leaf, MultiBinary) else 0
    return np.zeros(column_count, np.int64), np.full(column_count, 2)


def validate_space(space: Space[Any], name: str) -> None:
    """Raises `UserError` if the models and policies do not support `space`, referring to it as `name`."""
    if isinstance(space, Dict) and not all(isinstance(key, str) for key in space.spaces):
        raise UserError(f"The keys of the space {name} must be strings, got {list(space.keys())}.")
    if is_nested(space) and _get_children(space):
        for key, child in _get_children(space).items():
            validate_space(child, join_path(name, key))
    elif not isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
        raise UserError(
            f"The space {name} is {space}, which is not supported. Use Box, Discrete, MultiBinary or "
            "MultiDiscrete, alone or in a non-empty Dict or Tuple."
        )
    elif (value_count := get_discrete_ranges(space)[1].sum()) > MAX_DISCRETE:
        raise UserError(
            f"The space {name} has {value_count:,} discrete values. The maximum is {MAX_DISCRETE:,}."
        )


def get_channel_axis(shape: tuple[int, ...]) -> int:
    """Returns the channel axis, 0 or 2, of a three-dimensional frame of `shape`."""
    return 0 if shape[0] < shape[2] and shape[2] not in (1, 3, 4) else 2


def has_image_shape(space: Space[Any]) -> bool:
    """Returns whether `space` is a Box with two spatial axes and at most one channel axis.

    A fourth axis, before these, indexes a stack of such images.
    """
    if not isinstance(space, Box) or len(space.shape) not in (2, 3, 4):
        return False
    sides = list(space.shape[-3:])
    channel_count = sides.pop(get_channel_axis(space.shape[-3:])) if len(sides) == 3 else 1
    stack_size = math.prod(space.shape[:-3])
    return min(sides) >= MIN_FRAME_SIDE and max(channel_count, stack_size) <= MAX_CHANNELS


def is_image(space: Space[Any]) -> bool:
    """Returns whether `space` holds images that keep their content when their bounds are scaled to 8 bits.

    That excludes depth images with a wide range, and narrow matrices, which are tables of numbers.
    """
    if not (isinstance(space, Box) and has_image_shape(space) and space.is_bounded()):
        return False
    if space.dtype in (np.uint8, np.bool_):
        return True
    if len(space.shape) == 2 and min(space.shape) < _MIN_MATRIX_IMAGE_SIDE:
        return False
    low = space.low.min().item()
    high = space.high.max().item()
    if space.dtype.kind != "f":
        return bool(high - low <= 255)
    is_unit_range = low >= -1 and high <= 1
    return has_uniform_bounds(space) and (is_unit_range or (low == 0 and 128 <= high <= 256))


def has_uniform_bounds(space: Box) -> bool:
    """Returns whether all elements of `space` have the same bounds."""
    return bool((space.low == space.low.flat[0]).all() and (space.high == space.high.flat[0]).all())


def convert_to_array(value: Any, name: str) -> np.ndarray:
    """Returns `value` as an array, or raises a `UserError` that refers to it as `name` if it is ragged."""
    try:
        return np.asarray(value)
    except ValueError:
        raise UserError(f"{name} is ragged: its elements have different shapes.") from None


def validate_value(space: Space[Any], value: Any, name: str) -> Any:
    """Returns `value` as arrays with the shapes and dtypes of `space`. Errors refer to `value` as `name`.

    A value may exceed the bounds of its Box, but not the range of its dtype. A string is encoded if `space`
    is that of `text.encode_text`.
    """
    if is_nested(space):
        entries = zip(get_leaves(space, name).items(), flatten_value(space, value, name), strict=True)
        return unflatten_value(space, (validate_value(leaf, entry, path) for (path, leaf), entry in entries))
    if isinstance(value, str) and space == text.make_encoded_space():
        return text.encode_text(value)
    array = convert_to_array(value, name)
    shape = space.shape or ()
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} must be numeric, got {value!r}.")
    if array.shape != shape and not array.size == math.prod(shape) == 1:
        raise UserError(f"{name} has shape {array.shape}, expected {shape}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise UserError(f"{name} contains a value that is not finite: {array}.")
    if not isinstance(space, Box):
        starts, sizes = get_discrete_ranges(space)
        indices = array.ravel() - starts
        if ((indices < 0) | (indices >= sizes) | (indices % 1 != 0)).any():
            raise UserError(f"{name} is {value!r}, which is outside {space}.")
    elif array.dtype != space.dtype and array.size:
        low, high = get_dtype_range(space.dtype)
        if not low <= array.min().item() <= array.max().item() <= high:
            raise UserError(
                f"{name} has values from {array.min():g} to {array.max():g}, which its dtype {space.dtype} "
                "cannot hold."
            )
    return array.astype(space.dtype, copy=False).reshape(shape)


@functools.cache
def get_dtype_range(dtype: np.dtype) -> tuple[float, float]:
    """Returns the smallest and the largest finite value of the numeric `dtype`."""
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_same_shape(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Returns whether `shape` equals `other`, ignoring axes of length 1.

    A vector also matches a matrix of the same size, but not an image with three axes.
    """
    squeezed_shapes = ([length for length in lengths if length != 1] for lengths in (shape, other))
    shorter, longer = sorted(squeezed_shapes, key=len)
    return shorter == longer or (len(longer) == 2 and shorter == [math.prod(longer)])


def is_same_size(space: Space[Any], other: Space[Any]) -> bool:
    """Returns whether `space` and `other` have the same leaf paths, with shapes that pass `is_same_shape`."""
    leaves = get_leaves(space)
    other_leaves = get_leaves(other)
    return leaves.keys() == other_leaves.keys() and all(
        is_same_shape(leaf.shape or (), other_leaves[path].shape or ()) for path, leaf in leaves.items()
    )


def make_zero_value(space: Space[Any]) -> Any:
    """Returns the value of `space` that is closest to zero."""

    def clip_zero(leaf: Any) -> Any:
        starts, sizes = get_discrete_ranges(leaf)
        low = leaf.low if isinstance(leaf, Box) else starts
        high = leaf.high if isinstance(leaf, Box) else starts + sizes - 1
        return np.clip(0, low, high).astype(leaf.dtype).reshape(leaf.shape)[()]

    return map_leaves(clip_zero, space)


def count_logits(space: Space[Any]) -> int:
    """Returns the total size of the discrete columns of `space`, which is the length of an action mask."""
    return int(sum(get_discrete_ranges(leaf)[1].sum() for leaf in get_leaves(space).values()))


def flatten_mask(mask: Any) -> np.ndarray:
    """Flattens `mask`, an array or a nest of arrays, to one int8 flag per discrete value."""
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask)]
    is_nest = isinstance(mask, list | tuple)
    return np.concatenate([*map(flatten_mask, mask)]) if is_nest else np.ravel(mask).astype(np.int8)


def cast_value(space: Space[Any], value: Any) -> Any:
    """Casts `value`, from a space that passes `is_same_size`, to the shapes and dtypes of `space`."""
    return map_leaves(
        lambda leaf, entry: np.asarray(entry).astype(leaf.dtype).reshape(leaf.shape)[()], space, value
    )


def space_to_json(space: Space[Any]) -> dict[str, Any]:
    """Serializes `space` to JSON data, from which `space_from_json` restores an equal space."""
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": {key: space_to_json(child) for key, child in space.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(child) for child in space]}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, MultiDiscrete):
        ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **ranges, "dtype": str(space.dtype)}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    assert isinstance(space, Box)
    bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}


def space_from_json(data: dict[str, Any]) -> Space[Any]:
    """Deserializes a space from the `data` that `space_to_json` returned."""
    if data["type"] == "Dict":
        return Dict([(key, space_from_json(child)) for key, child in data["spaces"].items()])
    if data["type"] == "Tuple":
        return Tuple(map(space_from_json, data["spaces"]))
    if data["type"] == "MultiBinary":
        return MultiBinary(data["n"])
    dtype = np.dtype(data["dtype"])
    if data["type"] == "MultiDiscrete":
        return MultiDiscrete(data["nvec"], dtype.type, start=data["start"])
    if data["type"] == "Discrete":
        return Discrete(data["n"], start=data["start"], dtype=dtype.type)
    low = np.broadcast_to(np.array(data["low"], dtype), data["shape"])
    high = np.broadcast_to(np.array(data["high"], dtype), data["shape"])
    return Box(low, high, tuple(data["shape"]), dtype.type)


def _bound_to_json(bound: np.ndarray) -> Any:
    """Serializes `bound`, as a scalar if it is constant. JSON has no infinity, so that becomes a string."""
    values = np.where(np.isfinite(bound), bound.astype(object), bound.astype(str))
    return values.flat[0] if np.all(bound == bound.flat[0]) else values.tolist()


def _get_children(space: Space[Any]) -> dict[Any, Space[Any]]:
    if isinstance(space, Dict):
        return {key: space[key] for key in sorted(space.keys())}
    assert isinstance(space, Tuple)
    return dict(enumerate(space))
