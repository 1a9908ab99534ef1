import numpy as np
import pytest

from history_support import make_replay
from worldmodel_rl.evaluation.policy_comparison import estimate_interval, find_windows


def test_agreeing_members_leave_only_the_sampling_error():
    # The standard error of 1, 2, 3 is 1 / sqrt(3), and t(0.95, 2) is 2.920.
    assert estimate_interval(np.array([[1.0, 2, 3]] * 4), np.ones(3)) == pytest.approx(
        (0.314, 3.686), abs=1e-3
    )


def test_disagreement_of_members_does_not_average_out_over_windows():
    # The standard deviation of 1, 2, 3 is 1, times sqrt(1 + 1 / 3) and t(0.95, 2).
    differences = np.repeat([[1.0], [2], [3]], 1000, axis=1)
    assert estimate_interval(differences, np.ones(1000)) == pytest.approx((-1.372, 5.372), abs=1e-3)


def test_short_window_counts_by_its_length():
    assert estimate_interval(np.array([[4.0, 4, 2]] * 2), np.array([1, 1, 0.5])) == pytest.approx((4, 4))


def test_long_log_is_cut_into_windows_that_do_not_overlap():
    replay, *_ = make_replay(np.zeros([26, 1]), np.zeros([26, 1]))
    windows = find_windows(replay, 10, logged_only=True)
    assert (windows.rows[0].tolist(), windows.lengths.tolist()) == ([0, 10, 20], [10, 10, 5])
