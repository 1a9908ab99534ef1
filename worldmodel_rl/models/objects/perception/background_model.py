"""Classifies each color at each pixel as default background, changed background or object."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from worldmodel_rl.models.objects.perception.background_estimation import (
    compute_median_image,
    count_classes,
    estimate_changed_background,
    extrapolate_background_changes,
    find_irreversible_changes,
    inpaint_static_object,
)
from worldmodel_rl.models.objects.perception.frame_sample import FrameSample
from worldmodel_rl.models.objects.perception.palette import NUM_CLASSES, UNKNOWN_CLASS, Palette

# Persistence is the probability that a color is still at a pixel in the sample's distant frame.
MIN_STATIC_PERSISTENCE = 0.6  # Above this, a color is static at a pixel.
MAX_MOVING_PERSISTENCE = 0.45  # A color with a lower mean persistence belongs to moving objects.
MIN_MOVE_FRACTION = 0.12  # So does a color that both leaves and enters pixels in this fraction of its steps.
MAX_OBJECT_FRACTION = 0.05  # A color that covers more of a frame is not an object,
SMALL_OBJECT_PIXELS = 24  # unless it covers at most this many pixels.
MIN_SCROLLING_FRACTION = 0.15  # The background scrolls if this fraction of the median frame differs from it.
MIN_COVERAGE_RATIO = 3.0  # A color is an object if it has visited this multiple of its per-frame area.
MAX_PATCH_EXTENT = 0.45  # The fraction of the frame's height or width that a static object can span.
MAX_PATCHES = 64  # The maximum number of candidate static objects per color.
MIN_PLAYFIELD_FRACTION = 0.1  # A playfield color has this fraction of the frame and of the object pixels.


class BackgroundModel(NamedTuple):
    """The background images, and the per-pixel classification of the colors that differ from them."""

    background: np.ndarray
    """uint8 [H, W, C] The default background."""
    changed_background: np.ndarray
    """uint8 [H, W, C] The most likely color of each pixel after its terrain has changed."""
    is_object: np.ndarray
    """bool [NUM_CLASSES, H, W] Whether a class is an object at a pixel, if it differs from `background`."""


def fit_background_model(palette: Palette, sample: FrameSample) -> BackgroundModel:
    """Separates objects from background by the temporal statistics of each palette class in `sample`."""
    frames = sample.frames
    classes = palette.classify_colors(frames).numpy()
    median_image = compute_median_image(palette, frames, classes)
    is_object = _find_object_classes(palette, sample, classes, median_image)

    # The default background is the one before irreversible changes, even if the agent usually makes them
    # early. This keeps the meaning of "changed" independent of the policy.
    other_image = estimate_changed_background(palette, median_image, frames, classes, is_object)
    is_irreversible = find_irreversible_changes(palette, sample, classes, is_object)
    is_median_changed = is_irreversible[
        palette.classify_colors(other_image).numpy(), palette.classify_colors(median_image).numpy()
    ][..., None]
    background = np.where(is_median_changed, other_image, median_image)
    changed_background = np.where(is_median_changed, median_image, other_image)

    counts = count_classes(classes, palette.are_different(frames, background).numpy())
    is_object |= _mask_unseen_colors(counts, is_object, palette.classify_colors(background).numpy())
    changed_background = extrapolate_background_changes(palette, background, changed_background)
    return BackgroundModel(background, changed_background, is_object)


def _find_object_classes(
    palette: Palette, sample: FrameSample, classes: np.ndarray, background: np.ndarray
) -> np.ndarray:
    """Returns `BackgroundModel.is_object`, and inpaints static objects in `background` in place."""
    foreground = palette.are_different(sample.frames, background).numpy()
    counts = count_classes(classes, foreground)
    is_persistent = ~palette.are_different(sample.frames, sample.distant_frames).numpy()
    persistent_counts = count_classes(classes, foreground & is_persistent)
    is_background = palette.classify_colors(background).numpy() == np.arange(NUM_CLASSES)[:, None, None]

    frame_counts = _find_classes_per_frame(classes, foreground).sum(axis=0)
    is_moving = _count_moves(palette, sample, classes, background) > MIN_MOVE_FRACTION * frame_counts
    is_scrolling = _find_scrolling_classes(palette, sample.frames, classes, foreground)

    is_object = np.zeros(counts.shape, bool)
    is_object[UNKNOWN_CLASS] = True
    for color_class in np.flatnonzero((frame_counts > 0) & ~is_scrolling):
        visited = counts[color_class] > 0
        mean_area = counts[color_class].sum() / frame_counts[color_class]
        if mean_area > max(SMALL_OBJECT_PIXELS, MAX_OBJECT_FRACTION * visited.size):
            continue
        persistence = persistent_counts[color_class] / np.maximum(counts[color_class], 1)
        background_area = is_background[color_class].sum()
        if visited.sum() > MIN_COVERAGE_RATIO * mean_area and background_area < mean_area / 2:
            is_object[color_class] = True  # Includes objects that move only between episodes, such as goals.
        elif is_moving[color_class] or persistence[visited].mean() < MAX_MOVING_PERSISTENCE:
            is_static = is_background[color_class] | (
                (persistence > MIN_STATIC_PERSISTENCE) & (counts[color_class] > 1)
            )
            is_object[color_class] = ~is_static
            for patch in _find_static_patches(is_static, is_dynamic=visited & ~is_static):
                if inpaint_static_object(
                    palette, background, sample.frames, classes, patch, int(color_class)
                ):
                    is_object[color_class] |= patch
    return is_object


def _count_moves(
    palette: Palette, sample: FrameSample, classes: np.ndarray, background: np.ndarray
) -> np.ndarray:
    """Returns [NUM_CLASSES]: the number of steps in which each class both uncovers and covers background."""
    background_classes = palette.classify_colors(background).numpy()
    area_fraction = np.bincount(background_classes.ravel(), minlength=NUM_CLASSES) / classes[0].size
    is_background = area_fraction > MAX_OBJECT_FRACTION
    next_classes = palette.classify_colors(sample.adjacent_frames).numpy()
    covered = palette.are_different(sample.frames, background).numpy() & ~is_background[classes]
    next_covered = (
        palette.are_different(sample.adjacent_frames, background).numpy() & ~is_background[next_classes]
    )
    leaves = _find_classes_per_frame(classes, covered & ~next_covered)
    enters = _find_classes_per_frame(next_classes, next_covered & ~covered)
    return (leaves & enters).sum(axis=0)


def _find_scrolling_classes(
    palette: Palette, frames: np.ndarray, classes: np.ndarray, foreground: np.ndarray
) -> np.ndarray:
    """Returns bool [NUM_CLASSES]: the classes of a scrolling texture, including the rare ones.

    These classes blend smoothly into the most frequent class, whereas an object has a sharp edge.
    """
    if not palette.is_photographic or np.median(foreground.mean(axis=(1, 2))) < MIN_SCROLLING_FRACTION:
        return np.zeros(NUM_CLASSES, bool)
    left = classes[:, :, :-1].astype(np.int16)
    right = classes[:, :, 1:]
    is_smooth = ~palette.are_different(frames[:, :, :-1], frames[:, :, 1:]).numpy()
    pairs = left * NUM_CLASSES + right

    def count_pairs(mask: np.ndarray) -> np.ndarray:
        return np.bincount(pairs[mask], minlength=NUM_CLASSES**2).reshape(NUM_CLASSES, -1)

    border_counts = count_pairs(left != right)
    smooth_counts = count_pairs((left != right) & is_smooth)
    is_texture = np.arange(NUM_CLASSES) == np.bincount(classes.ravel()).argmax()
    for _ in range(NUM_CLASSES):
        is_texture |= smooth_counts[:, is_texture].sum(axis=1) > border_counts.sum(axis=1) / 3
    return is_texture


def _find_classes_per_frame(classes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns bool [N, NUM_CLASSES]: whether each frame has each class where `mask` [N, H, W] is set."""
    indices = np.flatnonzero(mask)
    is_present = np.zeros((len(classes), NUM_CLASSES), bool)
    is_present[indices // classes[0].size, classes.ravel()[indices]] = True
    return is_present


def _find_static_patches(is_static: np.ndarray, is_dynamic: np.ndarray) -> list[np.ndarray]:
    """Returns a mask [H, W] for each small connected component of `is_static` that adjoins `is_dynamic`."""
    labels, _ = ndimage.label(is_static, np.ones((3, 3)))
    boxes = ndimage.find_objects(labels)
    small_labels = [
        label
        for label in np.unique(labels[ndimage.maximum_filter(is_dynamic, 3) & is_static])
        if np.all(np.array(labels[boxes[label - 1]].shape) <= MAX_PATCH_EXTENT * np.array(is_static.shape))
    ]
    # More than MAX_PATCHES patches indicate a texture, and would be slow to process.
    return [labels == label for label in small_labels] if len(small_labels) <= MAX_PATCHES else []


def _mask_unseen_colors(
    counts: np.ndarray, is_object: np.ndarray, background_classes: np.ndarray
) -> np.ndarray:
    """Marks on each playfield the classes never observed there, since a new object may have any of them."""
    is_unseen = np.zeros_like(is_object)
    object_counts = (counts * is_object).sum(axis=0)
    for color_class in np.unique(background_classes):
        region = background_classes == color_class
        if (
            region.mean() > MIN_PLAYFIELD_FRACTION
            and object_counts[region].sum() > MIN_PLAYFIELD_FRACTION * object_counts.sum()
        ):
            is_unseen[~counts[:, region].any(axis=1)] |= region
    return is_unseen
