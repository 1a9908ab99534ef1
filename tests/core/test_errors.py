import pytest

from worldmodel_rl.core.errors import make_unknown_name_error

COLUMN_ROLES = ("observation", "action", "reward")


@pytest.mark.parametrize("name", ["rewad", "REWARD", "rewards"])
def test_unknown_name_error_suggests_close_match(name):
    error = make_unknown_name_error("role", name, COLUMN_ROLES)
    assert str(error) == f"Unknown role {name!r}. Did you mean 'reward'?"


def test_unknown_name_error_lists_valid_names_without_close_match():
    error = make_unknown_name_error("role", "time", COLUMN_ROLES)
    assert str(error) == "Unknown role 'time'. Valid values: observation, action, reward."


def test_unknown_name_error_omits_long_list():
    error = make_unknown_name_error("role", "time", map(str, range(100)))
    assert str(error) == "Unknown role 'time'."
