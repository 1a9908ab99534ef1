import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl import UserError
from worldmodel_rl.datasets.sources import load_dataset

PLAIN_CSV = """day,temperature,valve,profit,stop
a,20.5,1,0.25,0
a,21,2,-1.5,1
b,1019.125,1,2,0
b,18,3,0.5,0
b,17.75,1,1,0
"""
COLUMNS = {"observation": "temperature", "action": "valve", "reward": "profit", "terminated": "stop"}
DONE_CSV = "observation;action;reward;Done\n1,250;0;5;1\n2;;;\n7;1;6;0\n8;;;\n"
ARRAYS = {"observation": np.zeros([4, 2]), "action": [0, 1, 2], "reward": [1, 2, 3]}


def read_rows(dataset, *column_names):
    [shard] = dataset.iterate_shards()
    return [tuple(np.ravel(row[name]).item() for name in column_names) for row in shard]


def load_csv(directory, content, columns=COLUMNS):
    path = directory / "log.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(path, columns)


def test_csv_integer_actions_infer_discrete_space(tmp_path):
    assert load_csv(tmp_path, PLAIN_CSV).action_space == Discrete(3, start=1)


def test_csv_drops_only_step_without_next_observation(tmp_path):
    dataset = load_csv(tmp_path, PLAIN_CSV)
    assert read_rows(dataset, "first", "action", "reward", "observation", "terminated") == [
        (True, 0, 0, 20.5, False),
        (False, 1, 0.25, 21, False),
        (False, 2, -1.5, 21, True),
        (True, 0, 0, 1019.125, False),
        (False, 1, 2, 18, False),
        (False, 3, 0.5, 17.75, False),
    ]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV.replace(",", ";").replace(".", ","),
        PLAIN_CSV.replace(",", ";").replace(".", ",").replace("1019", "1.019"),
        PLAIN_CSV.replace("1019.125", '"1,019.125"'),
        PLAIN_CSV.replace(",", "\t").replace("-", "\u2212"),
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("-1.5", "(1.5)"),
        PLAIN_CSV.upper().replace(",", " , "),
        "Boiler log, January\n,,,,\n\n" + PLAIN_CSV.replace("\nb", "\n,,,,\n\nb", 1) + ",,,,\n",
        PLAIN_CSV.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
        PLAIN_CSV.replace(",0\n", ",\n").replace(",2,-", ",2.0,-"),
    ],
)
def test_csv_spreadsheet_formats_give_identical_rows(tmp_path, content):
    assert load_csv(tmp_path, content).digest == load_csv(tmp_path, PLAIN_CSV).digest


@pytest.mark.parametrize(
    ("content", "extra_columns", "message"),
    [
        ("Title\n" + PLAIN_CSV.replace("18", "#N/A"), {}, "'#N/A' in row 6, column 'temperature'"),
        (PLAIN_CSV.replace("18", "nan"), {}, "'nan' in row 5"),
        (PLAIN_CSV.replace("0.25", ""), {}, "row 2, column 'profit' of log.csv is empty"),
        (PLAIN_CSV.replace("3,0.5", ","), {}, "row 5, column 'valve' of log.csv is empty"),
        (PLAIN_CSV.replace("-1.5,1", "-1.5,2"), {}, "row 3, column 'stop' of log.csv must be true or false"),
        (PLAIN_CSV.replace("20.5", "20,5"), {}, "Row 2 has 6 cells"),
        (PLAIN_CSV.replace("20.5", '"20,5"'), {}, "decimal points, as in .* and decimal commas"),
        ("temperature;valve;profit;stop\n1,250;1;1;0\n2;1;1;1", {}, "Add decimal=point or decimal=comma"),
        (PLAIN_CSV.replace("day", "Profit"), {}, "more than one column 'profit'"),
        (PLAIN_CSV.replace("valve", "flap"), {}, "no column 'valve'.*flap"),
        (PLAIN_CSV.replace("b,18", "a,18"), {"episode": "day"}, "'a' appears again at row 5"),
        (PLAIN_CSV.encode("utf-16"), {}, "not UTF-8"),
        (PLAIN_CSV + "Total,1096,8,2,1", {}, "Row 7 starts with 'Total'"),
        (PLAIN_CSV.splitlines()[0], {}, "no steps"),
        (PLAIN_CSV, {"rewad": "x"}, "Did you mean 'reward'"),
    ],
)
def test_csv_error_names_invalid_or_ambiguous_input(tmp_path, content, extra_columns, message):
    with pytest.raises(UserError, match=message):
        load_csv(tmp_path, content, COLUMNS | extra_columns)


def test_csv_unassigned_done_column_is_rejected(tmp_path):
    with pytest.raises(UserError, match="'done' appears to mark episode ends"):
        load_csv(tmp_path, DONE_CSV, None)


def test_csv_last_row_of_episode_may_contain_only_observation(tmp_path):
    dataset = load_csv(tmp_path, DONE_CSV, {"truncated": "done", "decimal": "comma"})
    assert read_rows(dataset, "observation", "reward", "truncated") == [
        (1.25, 0, 0),
        (2, 5, 1),
        (7, 0, 0),
        (8, 6, 0),
    ]
    assert dataset.episode_limit == 1


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.sampled_from(["terminated", "truncated", ""])), min_size=1, max_size=5
    )
)
def test_arrays_with_next_observations_preserve_steps_and_episode_boundaries(episodes):
    steps = [
        (10 * episode_index + step_index, flag if step_index == length - 1 else "")
        for episode_index, (length, flag) in enumerate(episodes)
        for step_index in range(length)
    ]
    values, flags = map(np.array, zip(*steps, strict=True))
    arrays = {
        "observations": values,
        "next_observations": values + 1,
        "actions": values / 2,
        "rewards": values,
    }
    dataset = load_dataset(arrays | {"terminated": flags == "terminated", "truncated": flags == "truncated"})
    rows = read_rows(dataset, "first", "observation", "reward", "terminated", "truncated")
    assert [row[1] for row in rows if row[0]] == [10 * index for index in range(len(episodes))]
    assert [row[1:] for row in rows if not row[0]] == [
        (value + 1, value, flag == "terminated", flag == "truncated") for value, flag in steps
    ]


def test_arrays_with_final_observation_keep_last_step():
    assert load_dataset(ARRAYS).num_steps == 3


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ({"reward": [1, np.nan, 3]}, r"reward is nan at index \[1\]"),
        ({"action": [0, 1]}, "3 steps, but 2 values of action"),
    ],
)
def test_invalid_arrays_are_rejected(replacement, message):
    with pytest.raises(UserError, match=message):
        load_dataset(ARRAYS | replacement)


def test_with_spaces_rejects_different_size():
    with pytest.raises(UserError, match="but the env has"):
        load_dataset(ARRAYS).with_spaces([Box(0, 1, (3,))], Discrete(3))


def test_dataset_rejects_value_outside_space():
    with pytest.raises(UserError, match=r"value 2, which is outside Discrete\(2\)"):
        _ = load_dataset(ARRAYS).with_spaces([Box(0, 1, (2,))], Discrete(2)).num_steps


def test_exogenous_array_is_appended_to_observation():
    dataset = load_dataset(ARRAYS | {"exogenous": [5, 6, 7, 8]})
    [rows] = dataset.iterate_shards()
    assert (rows["observation"][:, 2].tolist(), dataset.exogenous_columns) == ([5, 6, 7, 8], (2,))
