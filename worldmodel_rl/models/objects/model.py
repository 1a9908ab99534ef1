"""The object-centric world model. It predicts object states, and renders frames only in `decode`."""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.core import nests, random
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.models.ensemble import Ensemble
from worldmodel_rl.models.experience import Experience, Transition
from worldmodel_rl.models.objects.encoder import ObjectEncoder
from worldmodel_rl.models.objects.features import transpose_state
from worldmodel_rl.models.objects.life_loss import LifeLossExperience, find_life_loss_onsets
from worldmodel_rl.models.objects.next_scene import NextSceneDistribution, get_slot_output_size
from worldmodel_rl.models.objects.state import ObjectState
from worldmodel_rl.models.objects.visit_counts import ProximityCounts, VisitationMap
from worldmodel_rl.models.reward_termination import RewardTerminationHead
from worldmodel_rl.models.world_model import Prediction
from worldmodel_rl.nets.layers import MLP, Dense
from worldmodel_rl.replay.buffer import ReplayBuffer

_OUTCOME_LOSS_WEIGHT = 4.0
_HALF_SCALE_REWARD_COUNT = 25  # The number of above-median real rewards that halves the intrinsic reward.
_AUGMENTATION_STD = 0.15  # Of the noise added to half of the training states, relative to `length_scale`.


class _Activations(NamedTuple):
    """The hidden activations for a state and an action."""

    state: ObjectState  # batch-last, with the members' batches concatenated
    context: tf.Tensor  # [members, batch, n], from the features of the whole state
    slots: tf.Tensor  # [members, batch, K, n]
    summary: tf.Tensor  # [members, batch, n], the input of the reward and termination head


class ObjectModel(Ensemble):
    """Predicts every object with one shared slot network, conditioned on a context vector of the scene.

    A step samples the reward and the termination first, and then the scene conditioned on them, so that an
    object disappears in the same step as the reward for hitting it.
    """

    encoder: ObjectEncoder

    def __init__(self, rng: np.random.Generator, encoder: ObjectEncoder, settings: ModelSettings) -> None:
        super().__init__(encoder, settings.ensemble_size)
        hidden_size = settings.hidden_size
        members = self.members
        action_size = encoder.actions.width
        self._extractor = encoder.feature_extractor
        self._perception = encoder.perception
        specs = nests.infer_output_spec(lambda: self._compute_features(encoder.initial_state(1)))
        state_size, slot_size, event_size = (spec.shape[-1] for spec in specs)

        def make_dense(
            input_size: int, output_size: int, *, gain: float = 1.0, is_output: bool = False
        ) -> Dense:
            return Dense(rng, input_size, output_size, members=members, gain=gain, is_output=is_output)

        self.trunk = MLP(rng, state_size + action_size + event_size, hidden_size, 2, members=members)
        self.embed_context = make_dense(hidden_size + 2 * action_size + event_size, hidden_size, gain=0.5)
        self.embed_identity = make_dense(2 * self._perception.num_slots, hidden_size, gain=2.0)
        self.embed_slot = make_dense(slot_size, hidden_size)
        self.slot_layers = [
            make_dense(hidden_size, hidden_size) for _ in range(max(1, settings.num_layers - 1))
        ]
        self.summary_layer = make_dense(3 * hidden_size + event_size, hidden_size)
        self.outcome = RewardTerminationHead(rng, hidden_size, members)
        self.embed_outcome = make_dense(3, hidden_size)
        slot_output_size = get_slot_output_size(settings.num_modes)
        self.slot_output = make_dense(hidden_size, slot_output_size, gain=0.1, is_output=True)
        self.slot_output.bias.assign(rng.normal(0, 0.2, self.slot_output.bias.shape).astype(np.float32))
        cell_count = int(np.prod(self._perception.grid_shape))
        self.terrain_output = make_dense(hidden_size, cell_count, gain=0.1, is_output=True)
        self.visitation = VisitationMap(self._perception.frame_shape[:2], self._extractor.length_scale)
        self.proximity = ProximityCounts(self._perception.slot_class, self._extractor.length_scale)

    def make_experience(self, replay: ReplayBuffer) -> LifeLossExperience:
        return LifeLossExperience(replay, self.encoder)

    def fit(self, experience: Experience) -> None:
        assert isinstance(experience, LifeLossExperience), "experience must come from make_experience()."
        states = experience.get_all_states()
        player_position = states.position[:, 0]
        experience.life_loss_indices = find_life_loss_onsets(
            experience.replay, player_position, self._extractor.length_scale
        )
        self.outcome.fit(experience)
        self.visitation.fit(player_position)
        self.proximity.fit(states)

    def get_intrinsic_reward_scale(self, rewards: np.ndarray, progress: float) -> float:
        """Returns the typical reward magnitude, decayed by `progress` and by the above-median `rewards`."""
        deviations = rewards[rewards != np.median(rewards)] - np.median(rewards)
        magnitude = np.abs(deviations).mean() if len(deviations) else 1.0
        relative_count = np.sum(deviations > 0) / _HALF_SCALE_REWARD_COUNT
        return float(magnitude * max(0, 1 - 1.5 * progress) / (1 + relative_count**3))

    def compute_intrinsic_reward(self, state: ObjectState, scale: tf.Tensor) -> tf.Tensor:
        return scale * self.proximity.compute_novelty(state)

    def augment_batch(self, examples: Transition, rng: np.random.Generator) -> Transition:
        """Adds noise to input positions and velocities, so that the model learns to correct its errors."""
        state = examples.state
        is_augmented = rng.random(examples.reward.shape) < 0.5
        std = np.float32(_AUGMENTATION_STD * self._extractor.length_scale) * is_augmented
        noise = rng.standard_normal([2, *state.position.shape], np.float32)
        step_error, accumulated_error = std[..., None, None] * state.present[..., None] * noise
        position = state.position + accumulated_error + step_error / 2
        velocity = state.velocity + step_error / 2
        return examples._replace(state=state._replace(position=position, velocity=velocity))

    def decode(self, state: ObjectState) -> tf.Tensor:
        return self._perception.render_scene(state.scene)

    def distance(self, state: ObjectState, other: ObjectState) -> tf.Tensor:
        """Sums the slots' position errors, as fractions of the frame. A presence mismatch counts as 0.1."""
        error = tf.norm((state.position - other.position) / self._extractor.frame_size.max(), axis=-1)
        slot_error = tf.where(state.present == other.present, state.present * tf.minimum(error, 0.25), 0.1)
        return tf.reduce_sum(slot_error, axis=-1)

    def predict_conservatively(self, state: ObjectState, action: Nest, seed: random.Seed) -> Prediction:
        """Caps the reward at the median at unvisited positions of the player, where it is extrapolated."""
        sample_step = functools.partial(self._sample_step, cap_unvisited_rewards=True)
        return self._sample_by_member(sample_step, state, action, seed)

    def _sample_step(
        self, state: ObjectState, action: tf.Tensor, seed: random.Seed, *, cap_unvisited_rewards: bool = False
    ) -> Prediction:
        outcome_seed, scene_seed = random.split(seed, 2)
        activations = self._compute_activations(state, action)
        reward, terminated, life_lost = self.outcome.sample(activations.summary, outcome_seed)
        if cap_unvisited_rewards:
            is_visited = self.visitation.is_visited(state.position[..., 0, :])
            reward = tf.where(is_visited, reward, tf.minimum(reward, self.outcome.median_reward))
        scene = self._predict_scene(activations, reward, terminated | life_lost).sample(scene_seed)
        next_state = state.make_next_state(nests.reshape_leading(scene, 1, action.shape[:2]), action)
        return Prediction(next_state, reward, terminated, life_lost)

    def _compute_log_likelihood(self, steps: Transition) -> tf.Tensor:
        activations = self._compute_activations(steps.state, steps.action)
        distribution = self._predict_scene(activations, steps.reward, steps.terminated | steps.life_lost)
        next_state = transpose_state(_flatten_members(steps.next_state))
        scene_log_prob = distribution.compute_log_likelihood(next_state)
        outcome_log_prob = self.outcome.log_likelihood(activations.summary, steps)
        return tf.reshape(scene_log_prob, outcome_log_prob.shape) + _OUTCOME_LOSS_WEIGHT * outcome_log_prob

    def _compute_uncertainty(self, state: ObjectState, action: tf.Tensor) -> tf.Tensor:
        """Returns the deviation of the next positions within modes, between modes and between members."""
        reward = tf.fill(action.shape[:2], self.outcome.median_reward)
        activations = self._compute_activations(state, action)
        distribution = self._predict_scene(activations, reward, tf.zeros_like(reward, tf.bool))
        return distribution.compute_position_deviation(self.members) / self._extractor.frame_size.max()

    def _compute_features(self, state: ObjectState) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return (
            self.encoder.features(state),
            self._extractor.compute_slot_features(transpose_state(state)),
            self._extractor.compute_event_features(transpose_state(state)),
        )

    def _compute_activations(self, state: ObjectState, action: tf.Tensor) -> _Activations:
        flat_state = _flatten_members(state)
        slot_class = self._perception.slot_class
        slot_count = self._perception.num_slots
        state_features, slot_features, event_features = nests.reshape_leading(
            self._compute_features(flat_state), 1, action.shape[:2]
        )
        context = self.trunk(tf.concat([state_features, action, event_features], axis=-1))
        shared = self.embed_context(
            tf.concat([context, 2 * action, 2 * state.action, event_features], axis=-1)
        )
        one_hot_ids = tf.concat([tf.eye(slot_count), tf.one_hot(slot_class, slot_count)], axis=-1)
        identity = self.embed_identity(tf.stack([one_hot_ids] * self.members))
        slots = tf.nn.relu(self.embed_slot(slot_features) + shared[:, :, None] + identity[:, None])
        for layer in self.slot_layers[:-1]:
            slots += tf.nn.relu(layer(slots))
        # Pooling over slots makes the reward for a collision independent of the other object's slot.
        pooled = tf.reduce_sum(tf.square(slots) * tf.cast(slot_class > 0, tf.float32)[:, None], axis=2)
        summary = tf.concat([context, event_features, slots[:, :, 0], tf.sqrt(pooled + 0.01)], axis=-1)
        return _Activations(
            transpose_state(flat_state), context, slots, tf.nn.relu(self.summary_layer(summary))
        )

    def _predict_scene(
        self, activations: _Activations, reward: tf.Tensor, is_terminal: tf.Tensor
    ) -> NextSceneDistribution:
        """Conditions the next scene on `reward` and on `is_terminal`, a termination or a life loss."""
        median_reward = self.outcome.median_reward
        outcome_flags = tf.stack([reward > median_reward, reward < median_reward, is_terminal], -1)
        outcome = self.embed_outcome(tf.cast(outcome_flags, tf.float32))
        slots = activations.slots + tf.nn.relu(self.slot_layers[-1](activations.slots) + outcome[:, :, None])
        slot_outputs, cell_logits = _flatten_members(
            (self.slot_output(slots), self.terrain_output(activations.context))
        )
        return NextSceneDistribution(
            self._extractor, activations.state, tf.transpose(slot_outputs), cell_logits
        )


def _flatten_members(nest: Nest) -> Nest:
    """Reshapes the leaves of `nest` from [members, batch, ...] to [members * batch, ...]."""
    return nests.reshape_leading(nest, 2, [-1])
