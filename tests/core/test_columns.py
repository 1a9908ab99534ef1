import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from worldmodel_rl import UserError
from worldmodel_rl.core import columns

VECTOR = Box(0, 1, (3,))
NEST = Dict({"gear": Discrete(3), "weather": Dict({"sun": Box(0, 1, ()), "wind": Box(0, 1, (2,))})})


def test_column_names_are_indices_or_paths():
    assert columns.get_column_names(VECTOR) == ["0", "1", "2"]
    assert columns.get_column_names(NEST) == ["gear", "weather/sun", "weather/wind/0", "weather/wind/1"]


@pytest.mark.parametrize(
    ("references", "space", "expected"),
    [
        ([2, "0", np.int64(2)], VECTOR, [2, 0]),
        (-1, VECTOR, [2]),
        ("weather", NEST, [1, 2, 3]),
        (["/weather/wind/1", 0], NEST, [3, 0]),
    ],
)
def test_references_resolve_to_indices_in_the_given_order(references, space, expected):
    assert columns.find_columns("exogenous", references, space) == expected


def test_numeric_header_takes_precedence_only_as_text():
    assert columns.find_columns("exogenous", ["2", 2], VECTOR, ("2", "b", "c")) == [0, 2]


@pytest.mark.parametrize(
    ("reference", "message"), [(3, "indices are 0 to 2"), ("prise", "Did you mean 'price'")]
)
def test_unknown_reference_is_refused(reference, message):
    with pytest.raises(UserError, match=message):
        columns.find_columns("exogenous", reference, VECTOR, ("room", "price", "wind"))
