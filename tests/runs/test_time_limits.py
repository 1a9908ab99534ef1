import dataclasses

import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.evaluation.evaluator import get_eval_episode_limit
from worldmodel_rl.replay.buffer import Episode
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.time_limits import infer_episode_limit

RUN_SPEC = RunSpec(HParams(), Discrete(2), Discrete(2))


def make_episodes(truncated_lengths, terminated_lengths=()):
    episodes = [Episode(0.0, length, True) for length in truncated_lengths]
    return episodes + [Episode(0.0, length, False) for length in terminated_lengths]


@pytest.mark.parametrize(
    ("episodes", "options", "expected"),
    [
        (make_episodes([], [5, 9]), {}, None),
        (make_episodes([50, 50], [7]), {}, 50),
        (make_episodes([4, 9, 11, 200, 200, 200]), {}, 200),
        (make_episodes([11]), {}, 1000),
        (make_episodes([6, 7, 7, 9, 11, 11, 11]), {}, 1000),
        (make_episodes([11, 11], [30]), {}, 1000),
        (make_episodes([11, 11]), {"unfinished_length": 300}, 1000),
        (make_episodes([49, 49]), {"logged_limit": 50}, 50),
        (make_episodes([5, 11]), {"logged_limit": 11}, 1000),
        (make_episodes([5, 11]), {"logged_limit": 200}, 200),
    ],
)
def test_only_repeated_maximum_length_is_time_limit(episodes, options, expected):
    assert infer_episode_limit(episodes, **options) == expected


@given(st.lists(st.integers(1, 2000), min_size=1), st.lists(st.integers(1, 2000)))
def test_limit_is_never_below_an_observed_episode(truncated_lengths, terminated_lengths):
    limit = infer_episode_limit(make_episodes(truncated_lengths, terminated_lengths))
    assert limit >= max(truncated_lengths + terminated_lengths)


def test_inferred_limit_does_not_cut_real_evaluation():
    run_spec = RUN_SPEC.with_episode_lengths(make_episodes([11] * 20))
    assert (run_spec.episode_limit, get_eval_episode_limit(run_spec)) == (11, 1000)


def test_declared_limit_is_kept():
    run_spec = dataclasses.replace(RUN_SPEC, episode_limit=200).with_episode_lengths(make_episodes([11] * 20))
    assert run_spec.episode_limit == get_eval_episode_limit(run_spec) == 200
