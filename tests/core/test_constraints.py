import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.constraints import normalize_constraints, parse_constraints
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.observation_ranges import RangeChecker, extend_ranges

SPACE = Dict(mode=Discrete(2), room=Box(-np.inf, np.inf, (2,)))


@pytest.mark.parametrize("column", ["humidity", 2, -1, "room/1"])
def test_column_is_found_by_header_index_or_path(column):
    constraints = parse_constraints({column: (0, 1)}, SPACE, ("mode", "temperature", "humidity"))
    assert constraints.to_json() == {"humidity": [0, 1]}


def test_overlapping_references_intersect():
    constraints = parse_constraints({"room": (0, math.inf), 2: (-5, 3)}, SPACE)
    assert constraints.to_json() == {"room/0": [0, None], "room/1": [0, 3]}


def test_limits_are_inclusive():
    observations = {"mode": np.zeros(3), "room": np.array([[9, 1], [9, 1.1], [9, -1e9]])}
    violations = parse_constraints({2: (None, 1)}, SPACE).find_violations(observations)
    assert violations[:, 0].tolist() == [False, True, False]


def test_command_line_form_equals_the_python_form():
    overrides = parse_overrides(["constraints={room: [16, 26], 1: [None, 3e2], 2: [-1, null]}, seed=1"])
    expected = normalize_constraints({"room": (16, 26), 1: (-math.inf, 300), 2: (-1, None)})
    assert normalize_constraints(HParams().replace(overrides).constraints) == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ([(0, 1)], "must map columns"),
        *(
            ({1: limits}, r"must be \(low, high\)")
            for limits in (3, "12", (2, 1), (None, None), (0, math.nan), (0, 1, 2), ("low", 1))
        ),
        ({"mode": (0, 1)}, "is discrete"),
        ({"rooom": (0, 1)}, "rooom"),
        ({"room": (0, 1), 1: (2, 3)}, "do not overlap"),
    ],
)
def test_invalid_constraints_raise(setting, message):
    with pytest.raises(UserError, match=message):
        parse_constraints(setting, SPACE)


def test_only_columns_far_outside_the_accumulated_range_are_outliers():
    ranges = {}
    for values in ([[0.0, 5]], [[10.0, 5]]):
        ranges = extend_ranges(ranges, SPACE, {"mode": np.zeros(1), "room": np.array(values)}, ())
    checker = RangeChecker(SPACE, ranges)
    assert checker.find_outliers({"mode": 1, "room": np.array([14.9, 5])}) == {}
    assert checker.find_outliers({"mode": 1, "room": np.array([-6, 5.1])}) == {1: (-6, 0, 10), 2: (5.1, 5, 5)}
