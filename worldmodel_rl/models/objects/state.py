"""The object model's state: tracked objects with a summary of their history, and a terrain grid."""

from typing import NamedTuple

import tensorflow as tf

from worldmodel_rl.models.objects.perception.scene import Scene

_VELOCITY_AVERAGE_RATE = 0.25
_MOTION_THRESHOLD = 0.25  # A displacement of fewer pixels is noise.


class ObjectState(NamedTuple):
    """K slots, of which slot 0 is the player: the object that the agent controls. Pairs are (y, x) pixels."""

    present: tf.Tensor  # [..., K], 0.0 or 1.0
    position: tf.Tensor  # [..., K, 2]; an absent object keeps its last position
    size: tf.Tensor  # [..., K, 2]
    velocity: tf.Tensor  # [..., K, 2]
    missed_frames: tf.Tensor  # [..., K], consecutive frames without a detection
    tilt: tf.Tensor  # [..., K]
    terrain: tf.Tensor  # [..., rows, columns] bool, whether a cell differs from the default background
    last_velocity: tf.Tensor  # [..., K, 2]
    size_delta: tf.Tensor  # [..., K, 2], the last change in size, as when a limb extends or retracts
    mean_velocity: tf.Tensor  # [..., K, 2], a moving average, since slow objects move only in some steps
    heading: tf.Tensor  # [..., K, 2], the sign of the last displacement along each axis
    idle_steps: tf.Tensor  # [..., K], steps since the object last moved, to time pauses and animations
    age: tf.Tensor  # [..., K], steps since the object appeared or disappeared
    steps_since_event: tf.Tensor  # [..., 2], steps since the last reward and since the start of this life
    action: tf.Tensor  # [..., A], the features of the last action, which often takes effect one step late

    @classmethod
    def from_scene(cls, scene: Scene, action: tf.Tensor) -> ObjectState:
        """Returns a state with the fields of `scene`, the features `action`, and no history."""
        zero_pairs = tf.zeros_like(scene.velocity)
        zeros = tf.zeros_like(scene.present)
        return cls(
            present=scene.present,
            position=scene.position,
            size=scene.size,
            velocity=scene.velocity,
            missed_frames=scene.missed_frames,
            tilt=scene.tilt,
            terrain=scene.terrain > 0.5,
            last_velocity=zero_pairs,
            size_delta=zero_pairs,
            mean_velocity=zero_pairs,
            heading=zero_pairs,
            idle_steps=zeros,
            age=zeros,
            steps_since_event=zero_pairs[..., 0, :],
            action=action,
        )

    @property
    def scene(self) -> Scene:
        """The fields that the tracker and the renderer use."""
        return Scene(
            present=self.present,
            position=self.position,
            size=self.size,
            velocity=self.velocity,
            missed_frames=self.missed_frames,
            tilt=self.tilt,
            terrain=tf.cast(self.terrain, tf.float32),
        )

    def make_next_state(self, scene: Scene, action: tf.Tensor) -> ObjectState:
        """Returns the state after `action` leads to `scene`, for both real and simulated steps."""
        has_same_presence = scene.present == self.present
        is_idle = tf.reduce_max(tf.abs(scene.velocity), axis=-1) < _MOTION_THRESHOLD
        mean_velocity = self.mean_velocity + _VELOCITY_AVERAGE_RATE * (scene.velocity - self.mean_velocity)
        return ObjectState.from_scene(scene, action)._replace(
            last_velocity=self.velocity,
            size_delta=(scene.size - self.size) * (scene.present * self.present)[..., None],
            mean_velocity=mean_velocity * scene.present[..., None],
            heading=tf.where(
                tf.abs(scene.velocity) < 2 * _MOTION_THRESHOLD, self.heading, tf.sign(scene.velocity)
            ),
            idle_steps=tf.where(has_same_presence & is_idle, self.idle_steps + 1, 0.0),
            steps_since_event=self.steps_since_event + 1,
            age=tf.where(has_same_presence, self.age + 1, 0.0),
        )
