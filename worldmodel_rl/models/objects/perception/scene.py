"""Outputs of the detector and the tracker. B is the batch size, K the slots, D the detections per frame."""

from typing import NamedTuple

import tensorflow as tf


class Scene(NamedTuple):
    """The tracker's state for a batch of frames, all float32. Pairs are (y, x), in pixels."""

    present: tf.Tensor
    """[B, K] 1 while the slot's object is detected, or is extrapolated through a flicker or occlusion."""
    position: tf.Tensor
    """[B, K, 2] The centroid. An absent slot keeps its last position."""
    size: tf.Tensor
    """[B, K, 2] The side lengths of the box that has the object's second moments."""
    velocity: tf.Tensor
    """[B, K, 2] The last displacement; 0 if the object is absent, has just appeared or has teleported."""
    missed_frames: tf.Tensor
    """[B, K] The number of consecutive frames in which a present object was not detected."""
    tilt: tf.Tensor
    """[B, K] The correlation of y and x over the object's pixels. It changes sign when a sprite flips."""
    terrain: tf.Tensor
    """[B, rows, columns] 1 where a grid cell differs from the default background."""


class Detections(NamedTuple):
    """The objects detected in individual frames, by decreasing area. Entries with area 0 are padding."""

    area: tf.Tensor
    """[B, D] The pixel count."""
    position: tf.Tensor
    """[B, D, 2] The centroid."""
    size: tf.Tensor
    """[B, D, 2] As in `Scene`."""
    color: tf.Tensor
    """[B, D, C] The mean color, from 0 to 255."""
    color_group: tf.Tensor
    """[B, D] int32. The label of the group of palette classes that the object consists of."""
    tilt: tf.Tensor
    """[B, D] As in `Scene`."""
    terrain: tf.Tensor
    """[B, rows, columns] 1 for a changed cell, 0 for an unchanged one, 0.5 if objects occlude it."""
