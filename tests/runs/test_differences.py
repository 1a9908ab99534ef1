import dataclasses

from gymnasium.spaces import Discrete

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.runs.differences import Difference, find_differences
from worldmodel_rl.runs.run_spec import RunSpec

STORED = RunSpec(HParams(), Discrete(2), Discrete(2))


def test_find_differences_reports_settings_spaces_and_data():
    requested = RunSpec(HParams(seed=1), Discrete(3), Discrete(2), logged_digest="abc")
    assert find_differences(STORED, requested) == [
        Difference("seed", 0, 1),
        Difference("observation_space", Discrete(2), Discrete(3)),
        Difference("logged_digest", "", "abc"),
    ]


def test_find_differences_ignores_resume_mutable_settings():
    assert not find_differences(STORED, dataclasses.replace(STORED, hparams=HParams(checkpoint_seconds=1)))
