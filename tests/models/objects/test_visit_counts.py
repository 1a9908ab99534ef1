import numpy as np
import pytest
import tensorflow as tf

from worldmodel_rl.models.objects.state import ObjectState
from worldmodel_rl.models.objects.visit_counts import ProximityCounts, VisitationMap


def make_states(x_coordinates):
    """Returns states of 2-pixel objects at y = 0 and `x_coordinates` [batch, K]."""
    position = np.float32([[[0, x] for x in row] for row in x_coordinates])
    state = ObjectState._make([None] * len(ObjectState._fields))
    return state._replace(position=position, size=np.full_like(position, 2), present=position[..., 0] + 1)


@pytest.fixture
def counts():
    """Counts after 30 steps of contact with slot 1, which has the same class as slot 2."""
    counts = ProximityCounts(tf.Variable([0, 1, 1, 3]), length_scale=1)
    counts.fit(make_states([[0, 0, 50, 50]] * 30))
    return counts


def test_visitation_map_marks_cells_adjacent_to_visits():
    visitation = VisitationMap((40, 40), length_scale=4)
    visitation.fit(np.float32([[10, 10], [39.9, 0]]))
    positions = tf.constant([[10, 13.9], [10, 14], [7.9, 10], [45, -3]])
    assert visitation.is_visited(positions).numpy().tolist() == [True, False, False, True]


def test_novelty_increases_with_proximity(counts):
    states = make_states([[0, 50, 50, 50], [0, 50, 50, 3], [0, 50, 50, 0]])
    assert counts.compute_novelty(states).numpy().tolist() == [0, 0.5, 1]


def test_novelty_decreases_for_all_slots_of_visited_class(counts):
    assert counts.compute_novelty(make_states([[0, 50, 0, 50]])).numpy().tolist() == [0.25]
