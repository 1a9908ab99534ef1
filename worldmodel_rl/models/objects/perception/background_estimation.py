"""Estimates the default background image and the image that changed terrain shows.

Throughout, `frames` is uint8 [N, H, W, C], `classes` holds their palette classes [N, H, W], and `is_object`
is as in `BackgroundModel`.
"""

import numpy as np
from scipy import ndimage

from worldmodel_rl.models.objects.perception.frame_sample import FrameSample
from worldmodel_rl.models.objects.perception.palette import NUM_CLASSES, Palette

MAX_MEDIAN_FRAMES = 64  # The number of frames in a per-pixel median.
MIN_UNCOVERED_FRACTION = 0.25  # A patch is a static object only if this much of it is ever uncovered.
EXPOSURE_THRESHOLD = 0.9  # Frames with this fraction of a patch's maximum exposure show its background.
MIN_CONTRAST = 30.0  # A static object differs from its background by this much in at least one channel.
TEXTURE_RANGE = 2.0  # A texture's range around its median color, in median absolute deviations.
MAX_UNIFORM_REGION = 0.05  # A background color below this fraction of the frame changes uniformly.
MIN_FRAME_FRACTION = 0.05  # A color in a smaller fraction of the frames is a flash or a title screen.
IRREVERSIBLE_RATIO = 4  # A change is irreversible if this many times more pixels make it than revert it.


def count_classes(classes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns [NUM_CLASSES, H, W]: the count of each class at each pixel, where `mask` [N, H, W] is set."""
    pixel_count = classes[0].size
    indices = np.flatnonzero(mask)
    keys = classes.ravel()[indices].astype(np.int64) * pixel_count + indices % pixel_count
    return np.bincount(keys, minlength=NUM_CLASSES * pixel_count).reshape(NUM_CLASSES, *classes.shape[1:])


def compute_median_image(palette: Palette, frames: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns [H, W, C]: each pixel's median color within its most frequent class."""
    stride = -(-len(frames) // MAX_MEDIAN_FRAMES)
    frames = frames[::stride]
    classes = classes[::stride]
    is_mode = classes == count_classes(classes, np.ones(classes.shape, bool)).argmax(axis=0)
    sorted_frames = np.sort(np.where(is_mode[..., None], frames, np.uint8(255)), axis=0, kind="stable")
    image = np.take_along_axis(sorted_frames, (is_mode.sum(axis=0) // 2)[None, ..., None], axis=0)[0]
    if palette.is_photographic:  # Noise moves a pixel across class boundaries, which biases that median.
        is_close = ~palette.are_different(frames, image).numpy()[..., None]
        mean = ((frames * is_close).sum(axis=0) + image) / (is_close.sum(axis=0) + 1)
        image = np.rint(mean).astype(np.uint8)
    return image


def inpaint_static_object(
    palette: Palette,
    background: np.ndarray,
    frames: np.ndarray,
    classes: np.ndarray,
    patch: np.ndarray,
    color_class: int,
) -> bool:
    """Returns whether the mask `patch` [H, W] holds a mostly static object of class `color_class`.

    If the object is part of `background`, it is inpainted in place from the frames that it occludes least.
    """
    classes = classes[:, patch]
    is_covered = classes == color_class
    is_varying = ~is_covered.all(axis=0)
    if is_varying.mean() <= MIN_UNCOVERED_FRACTION or is_covered[:, is_varying].mean(axis=1).min() >= 0.5:
        return False
    # The patch may adjoin background of the object's color, which is a large area that is never uncovered.
    object_mask = patch.copy()
    object_mask[patch] = is_varying | (is_varying.mean() > 1 - MIN_UNCOVERED_FRACTION)
    background_classes = palette.classify_colors(background).numpy()
    in_background = object_mask & (background_classes == color_class)
    if not in_background.any():
        return True

    # The more frequent a color is in the background, the less likely it is to be another object.
    class_counts = np.bincount(background_classes.ravel(), minlength=NUM_CLASSES)
    exposure = (class_counts[classes] * ~is_covered).sum(axis=1)
    exposed_indices = np.flatnonzero(exposure >= EXPOSURE_THRESHOLD * exposure.max())[:MAX_MEDIAN_FRAMES]
    inpainted = background.copy()
    dilated_mask = ndimage.maximum_filter(object_mask, 5)
    inpainted[dilated_mask] = np.median(frames[exposed_indices][:, dilated_mask], axis=0)
    is_occluded = object_mask & (palette.classify_colors(inpainted).numpy() == color_class)
    inpainted = inpainted[
        tuple(ndimage.distance_transform_edt(is_occluded, return_distances=False, return_indices=True))
    ]
    # A patch of texture also varies when an object covers it, but inpainting such a patch adds edges.
    contrast = np.abs(inpainted[in_background].astype(int) - background[in_background]).max(axis=1).mean()
    if contrast < MIN_CONTRAST or _compute_total_variation(inpainted) > _compute_total_variation(background):
        return False
    background[:] = inpainted
    return True


def estimate_changed_background(
    palette: Palette, background: np.ndarray, frames: np.ndarray, classes: np.ndarray, is_object: np.ndarray
) -> np.ndarray:
    """Returns [H, W, C]: each pixel's most frequent non-object color other than `background`, if any."""
    counts = count_classes(classes, palette.are_different(frames, background).numpy()) * ~is_object
    frame_indices = (classes == counts.argmax(axis=0)).argmax(axis=0)
    changed_background = np.take_along_axis(frames, frame_indices[None, ..., None], axis=0)[0]
    return np.where(counts.any(axis=0)[..., None], changed_background, background)


def find_irreversible_changes(
    palette: Palette, sample: FrameSample, classes: np.ndarray, is_object: np.ndarray
) -> np.ndarray:
    """Returns bool [old class, new class]: the permanent background changes, such as a broken brick."""
    indices = np.flatnonzero(palette.are_different(sample.frames, sample.distant_frames))
    frame, pixel = np.divmod(indices, classes[0].size)
    distant_classes = palette.classify_colors(sample.distant_frames).numpy()
    transitions = np.stack([classes.ravel()[indices], distant_classes.ravel()[indices]])
    transitions = np.where(sample.is_distant_later[frame], transitions, transitions[::-1]).astype(np.int64)
    is_background = ~is_object.reshape(NUM_CLASSES, -1)[transitions, pixel].any(axis=0)
    old, new = transitions[:, is_background]
    pixel_key = pixel[is_background] * NUM_CLASSES**2
    unreverted = np.setdiff1d(pixel_key + old * NUM_CLASSES + new, pixel_key + new * NUM_CLASSES + old)
    counts = np.bincount(unreverted % NUM_CLASSES**2, minlength=NUM_CLASSES**2).reshape(NUM_CLASSES, -1)
    is_in_frame = [np.bincount(image.ravel(), minlength=NUM_CLASSES) > 0 for image in classes]
    is_frequent = np.mean(is_in_frame, axis=0) > MIN_FRAME_FRACTION
    return (counts > IRREVERSIBLE_RATIO * (counts.T + 1)) & is_frequent[:, None]


def extrapolate_background_changes(
    palette: Palette, background: np.ndarray, changed_background: np.ndarray
) -> np.ndarray:
    """Completes `changed_background`: a pixel that never changed gets the median change of its class."""
    image = changed_background.copy()
    has_changed = (changed_background != background).any(axis=-1)
    background_classes = palette.classify_colors(background).numpy()
    for color_class in np.unique(background_classes[has_changed]):
        region = background_classes == color_class
        if region.mean() < MAX_UNIFORM_REGION:
            image[region & ~has_changed] = np.median(changed_background[region & has_changed], axis=0)
    return image


def compute_obstacle_map(images: np.ndarray, visited_positions: np.ndarray, window_size: int) -> np.ndarray:
    """Returns [N, H, W]: the local fraction of `images` that differs from the color at `visited_positions`.

    The fraction is taken over squares of `window_size` pixels. The texture of the traversable area maps to
    0, since a network could otherwise use it to memorize positions.
    """
    if not len(visited_positions):
        return np.zeros(images.shape[:-1], np.float32)
    visited_pixels = (0, *visited_positions.round().astype(int).T)
    contrast = np.abs(images - np.median(images[visited_pixels], axis=0)).max(axis=-1)
    is_obstacle = contrast > MIN_CONTRAST + TEXTURE_RANGE * np.median(contrast[visited_pixels])
    return ndimage.uniform_filter(is_obstacle.astype(np.float32), (1, window_size, window_size))


def _compute_total_variation(image: np.ndarray) -> int:
    return sum(int(np.abs(np.diff(image.astype(np.int16), axis=axis)).sum()) for axis in (0, 1))
