import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl.learners.returns import compute_gae


def compute_advantages(reward, value, next_value, terminated, truncated, gamma, lambda_):
    floats = [tf.constant(values, tf.float32)[:, None] for values in (reward, value, next_value)]
    flags = [tf.constant(np.array(values, bool))[:, None] for values in (terminated, truncated)]
    return compute_gae(*floats, *flags, gamma, lambda_).numpy()[:, 0]


def test_gae_decays_td_errors_by_gamma_times_lambda():
    # The TD errors are 1 + 1 - 1 = 1, 2 + 2 - 2 = 2 and 3 + 4 - 4 = 3, and gamma * lambda is 1 / 4.
    advantages = compute_advantages([1, 2, 3], [1, 2, 4], [2, 4, 8], [0, 0, 0], [0, 0, 0], 0.5, 0.5)
    assert advantages == pytest.approx([1 + 2.75 / 4, 2 + 3 / 4, 3])


@pytest.mark.parametrize(("terminated", "truncated", "expected"), [(0, 1, 10), (1, 0, 1), (1, 1, 1)])
def test_gae_bootstraps_at_truncation_but_not_at_termination(terminated, truncated, expected):
    advantages = compute_advantages([1, 100], [0, 0], [10, 0], [terminated, 0], [truncated, 0], 0.9, 1.0)
    assert advantages[0] == pytest.approx(expected)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(-5, 5), st.booleans()), min_size=1, max_size=8))
def test_gae_with_lambda_one_gives_discounted_return(steps):
    rewards, values, terminations = map(list, zip(*steps, strict=True))
    expected = []
    discounted_return = 0.0
    for reward, terminated in zip(reversed(rewards), reversed(terminations), strict=True):
        discounted_return = reward + (0.0 if terminated else 0.9 * discounted_return)
        expected.insert(0, discounted_return)
    advantages = compute_advantages(
        rewards, values, [*values[1:], 0], terminations, [0] * len(steps), 0.9, 1.0
    )
    assert advantages + values == pytest.approx(expected, abs=1e-4)
