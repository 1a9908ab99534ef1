"""Connected-component labeling of a batch of label images, on their run-length encoding."""

from typing import NamedTuple

import tensorflow as tf

POINTER_JUMPS = 4  # Each merge iteration shortens chains of runs by a factor of 2**POINTER_JUMPS.


class PixelRuns(NamedTuple):
    """Horizontal runs of one nonzero label, sorted by frame, label, row and column. All are int32 [N]."""

    frame: tf.Tensor
    label: tf.Tensor
    row: tf.Tensor
    start: tf.Tensor
    length: tf.Tensor


def find_run_edges(labels: tf.Tensor) -> tf.Tensor:
    """Returns bool [B, H, W + 1]: where runs start or end in uint8 `labels` [B, H, W]."""
    return tf.pad(labels, [[0, 0], [0, 0], [0, 1]]) != tf.pad(labels, [[0, 0], [0, 0], [1, 0]])


def find_runs(labels: tf.Tensor, edges: tf.Tensor) -> PixelRuns:
    """Returns the runs of uint8 `labels` [B, H, W], given their `edges` from `find_run_edges`."""
    _, height, width = labels.shape
    edge_indices = tf.cast(tf.where(tf.reshape(edges, [-1]))[:, 0], tf.int32)
    line = edge_indices[:-1] // (width + 1)
    start = edge_indices[:-1] % (width + 1)
    length = edge_indices[1:] - edge_indices[:-1]
    label = tf.cast(
        tf.gather(tf.reshape(labels, [-1]), line * width + tf.minimum(start, width - 1)), tf.int32
    )
    runs = tf.stack([line // height, label, line % height, start, length], axis=1)
    runs = tf.gather(runs, tf.where((label > 0) & (start < width))[:, 0])
    # top_k is stable, so the runs of one label stay in row-major order.
    order = tf.math.top_k(runs[:, 0] * -256 - runs[:, 1], tf.shape(runs)[0]).indices
    return PixelRuns(*tf.unstack(tf.gather(runs, order), axis=1))


def label_components(runs: PixelRuns, shape: tuple[int, int], radius: int) -> tf.Tensor:
    """Returns int32 [N]: the component index of each of `runs`, numbered by first occurrence from 0.

    Pixels with the same label are connected if they are at most `radius` apart along both axes. `shape` is
    the height and width of the images.
    """
    run_indices = tf.range(tf.size(runs.row))
    neighbors = _find_neighbors(runs, run_indices, shape, radius)

    def compress_paths(root: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        for _ in range(POINTER_JUMPS):
            root = tf.gather(root, root)
        return root, tf.gather(root, neighbors)

    def merge_roots(root: tf.Tensor, neighbor_root: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        parent = tf.math.unsorted_segment_min(
            tf.minimum(root, neighbor_root), tf.maximum(root, neighbor_root), tf.size(root)
        )
        return compress_paths(tf.minimum(root, parent))

    root, _ = tf.while_loop(
        lambda root, neighbor_root: tf.reduce_any(root != neighbor_root),
        merge_roots,
        compress_paths(tf.reduce_min(neighbors, axis=0)),
    )
    return tf.unique(root).idx


def _find_neighbors(
    runs: PixelRuns, run_indices: tf.Tensor, shape: tuple[int, int], radius: int
) -> tf.Tensor:
    """Returns [2 * radius + 1, N]: each run's first neighbor in each nearby row, or else its own index.

    The first neighbor suffices, because the others are linked to the run from their side.
    """
    rows = shape[0] + radius
    columns = shape[1] + radius
    line = tf.cast((runs.frame * 256 + runs.label) * rows + runs.row, tf.int64)
    first = line * columns + tf.cast(runs.start, tf.int64)
    last = first + tf.cast(runs.length - 1, tf.int64)
    shifts = tf.constant([[shift * columns] for shift in range(-radius, radius + 1)], tf.int64)
    lower_bound = first + (shifts - radius)
    candidates = tf.reshape(
        tf.searchsorted(last[None], tf.reshape(lower_bound, [1, -1])), tf.shape(lower_bound)
    )
    sentinel = tf.constant([tf.int64.max], tf.int64)
    is_neighbor = tf.gather(tf.concat([first, sentinel], axis=0), candidates) <= last + (shifts + radius)
    return tf.where(is_neighbor, candidates, run_indices)
