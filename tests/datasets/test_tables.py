import datetime
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from gymnasium.spaces import Box, Discrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl import UserError
from worldmodel_rl.datasets.sources import load_dataset

COLUMNS = {"observation": "level", "action": "valve"}
ROW_COUNT = 40


def make_frame(level_offset=0):
    """Returns a log in which the level rises by 1.5 in each step of 15 minutes, across midnight."""
    steps = np.arange(ROW_COUNT)
    times = pd.date_range("2026-03-01 20:00", periods=ROW_COUNT, freq="15min")
    return pd.DataFrame({"stamp": times, "level": level_offset + 1.5 * steps, "valve": steps % 7 / 7})


def load_frame(frame, **columns):
    return load_dataset(frame, COLUMNS | columns)


def load_lines(directory, lines, **columns):
    path = directory / "log.csv"
    path.write_text("\n".join(lines) + "\n")
    return load_dataset(path, COLUMNS | columns)


def read_shard(dataset):
    return np.concatenate([*dataset.iterate_shards()])


def assert_steps(dataset, step_count, episode_count):
    """Asserts the counts, and that every step is one that the system of `make_frame` can take."""
    rows = read_shard(dataset)
    level_changes = np.diff(rows["observation"][:, 0])[~rows["first"][1:]]
    assert level_changes.tolist() == [1.5] * step_count
    assert rows["first"].sum() == episode_count


def write_workbook(path, frames):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        for name, frame in frames.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate([["Tank export"], [], frame.columns, *frame.itertuples(index=False)]):
                sheet.write_row(index, 1, row)
    return path


@pytest.mark.parametrize("form", ["csv", "parquet", "xlsx", "polars", "lazy", "index", "nullable"])
def test_every_format_gives_identical_rows(tmp_path, form):
    frame = make_frame().drop([10, 11]).round({"valve": 12})[::-1]
    polars_frame = pl.DataFrame({name: frame[name].to_numpy() for name in frame})
    path = tmp_path / f"log[1].{form}"
    sources = {
        "csv": lambda: frame.to_csv(path, index=False) or path,
        "parquet": lambda: polars_frame.write_parquet(path) or path,
        "xlsx": lambda: write_workbook(path, {"About": frame[["stamp"]], "Data": frame}),
        "polars": lambda: polars_frame,
        "lazy": polars_frame.lazy,
        "index": lambda: frame.set_index("stamp").rename_axis(None).tz_localize("UTC"),
        "nullable": frame.convert_dtypes,
    }
    dataset = load_frame(sources[form]())
    assert_steps(dataset, 36, 2)
    assert dataset.digest == load_frame(frame).digest


def test_workbook_with_two_matching_sheets_requires_sheet(tmp_path):
    path = write_workbook(tmp_path / "log.xlsx", {"A": make_frame(), "B": make_frame(100)})
    with pytest.raises(UserError, match="Add sheet=NAME"):
        load_frame(path)
    assert read_shard(load_frame(path, sheet="B"))["observation"][0] == 100


def test_missing_reader_gives_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UserError, match=r'pip install "\.\[excel\]"'):
        load_frame(write_workbook(tmp_path / "log.xlsx", {"A": make_frame()}))


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "hdf5"])
def test_corrupt_file_is_user_error(tmp_path, suffix):
    path = tmp_path / f"log.{suffix}"
    path.write_text("level,valve\n1,2\n" * 9)
    with pytest.raises(UserError, match=path.name):
        load_dataset(path)


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({5: '7.5,0.5,"stuck,1'}, "Row 7 of log.csv has an unclosed quote before 'stuck,1'"),
        ({5: '7.5,0.5,"stuck,1', 6: '9,0.5,3",1'}, "Row 7 of log.csv has an unclosed quote"),
        ({5: "7,5,0.5,ok,", 9: "13.5,0.5,ok,"}, "Row 7 has 5 cells"),
        ({5: "0.5,3,1"}, "Row 7 has 3 cells"),
    ],
)
def test_malformed_csv_row_is_rejected(tmp_path, replacements, message):
    lines = [replacements.get(step, f"{1.5 * step},0.5,ok,1") for step in range(ROW_COUNT)]
    with pytest.raises(UserError, match=message):
        load_lines(tmp_path, ["level,valve,note,count", *lines])


def test_unclosed_quote_in_long_file_names_row(tmp_path):
    with pytest.raises(UserError, match=r"Row 3 of log\.csv has an unclosed quote"):
        load_lines(tmp_path, ["level,valve,note", "1,2,ok", '1,2,"stuck', *["1,2,ok"] * 30_000])


@pytest.mark.parametrize(
    "ending", [',"two\nlines, a comma"', ',3" pipe', ', "a, b" ', ",ok,", "", ",ok\nlevel,valve,note"]
)
def test_harmless_csv_irregularity_is_accepted(tmp_path, ending):
    lines = [f"{1.5 * step},0.5{ending if step == 5 else ',ok'}" for step in range(ROW_COUNT)]
    assert_steps(load_lines(tmp_path, ["level,valve,note", "m,%,", *lines]), 39, 1)


@pytest.mark.parametrize("first_lines", [[], ["Step test"], ["t,level,valve"], ["0,1,2"]])
@pytest.mark.parametrize("index_type", [int, str])
def test_columns_by_index_keep_first_data_row(tmp_path, first_lines, index_type):
    lines = [f"{step},{1.5 * step + 1},2" for step in range(ROW_COUNT)]
    dataset = load_lines(tmp_path, first_lines + lines, observation=index_type(1), action=index_type(2))
    assert_steps(dataset, 39, 1)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.permutations([*range(ROW_COUNT), 3, 3, 17]))
def test_row_order_and_duplicates_do_not_change_dataset(indices):
    assert load_frame(make_frame().iloc[indices]).digest == load_frame(make_frame()).digest


@pytest.mark.parametrize(
    "time_format",
    [
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%d-%b-%y %H:%M",
    ],
)
def test_text_times_are_found_and_parsed(time_format):
    frame = make_frame()[::-1]
    dataset = load_frame(frame.assign(stamp=frame["stamp"].dt.strftime(time_format)))
    assert_steps(dataset, 39, 1)
    assert dataset.table_schema["period_seconds"] == 900


def test_date_and_time_of_day_columns_are_combined():
    frame = make_frame().drop(30)[::-1]
    times = frame.pop("stamp").dt
    assert_steps(load_frame(frame.assign(Date=times.date, Time=times.time)), 37, 2)


def test_jitter_does_not_split_episodes():
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, ROW_COUNT)
    frame = make_frame().drop(columns="stamp").assign(**{"Time (s)": np.arange(ROW_COUNT) + jitter})
    assert_steps(load_frame(frame.drop([20, 21])), 36, 2)


def test_gap_is_not_a_time_limit():
    assert load_frame(make_frame().drop(10)).episode_limit is None


@pytest.mark.parametrize("offset_seconds", [0, 200])
def test_restarted_clock_starts_new_episode(offset_seconds):
    second = make_frame(100)
    second["stamp"] += datetime.timedelta(seconds=offset_seconds)
    assert_steps(load_frame(pd.concat([make_frame(), second])), 78, 2)


def make_interleaved_frame():
    frames = [make_frame().assign(tank="A"), make_frame(100).assign(tank="B")]
    return pd.concat(frames).sort_values("stamp", kind="stable")


@pytest.mark.parametrize("columns", [{"unit": "tank"}, {"episode": "tank"}, {"unit": "tank", "time": ""}])
def test_interleaved_units_are_separated(columns):
    assert_steps(load_frame(make_interleaved_frame(), **columns), 78, 2)


def test_interleaved_units_without_role_are_rejected():
    with pytest.raises(UserError, match=r"row 1, column 'stamp'.*also that of row 0.*add unit=tank"):
        load_frame(make_interleaved_frame())


def test_conflicting_rows_with_one_time_are_rejected():
    frame = make_frame()
    with pytest.raises(UserError, match="also that of row 5"):
        load_frame(pd.concat([frame[:6], make_frame(100)[5:6], frame[6:]]))


@pytest.mark.parametrize("stamps", [make_frame()["stamp"].dt.date, np.arange(ROW_COUNT) * 7 % 11])
def test_unnamed_time_column_that_is_no_clock_keeps_row_order(stamps):
    assert_steps(load_frame(make_frame().drop(columns="stamp").assign(time=stamps)), 39, 1)


def test_invalid_time_names_row_and_column():
    frame = make_frame().astype({"stamp": str})
    frame.loc[7, "stamp"] = "noon"
    with pytest.raises(UserError, match="'noon' in row 7, column 'stamp'"):
        load_frame(frame, time="stamp")


@pytest.mark.parametrize(
    ("column", "rows", "step_count", "episode_count", "note"),
    [
        ("level", [5, 6, 20], 39, 1, "Filled the missing 'level' in 3 rows (5, 6, 20)"),
        ("level", [5, 6, 7, 8], 34, 2, "Dropped 4 rows (5, 6, 7, ...)"),
        ("level", [0], 38, 1, "Dropped 1 row (0)"),
        ("valve", [5, 6], 37, 2, "Ended the episode at 2 rows (5, 6)"),
    ],
)
@pytest.mark.parametrize("marker", [None, "#N/A"])
def test_missing_cells_are_repaired_and_reported(column, rows, step_count, episode_count, note, marker):
    frame = make_frame().astype({column: object})
    frame.loc[rows, column] = marker
    dataset = load_frame(frame)
    assert_steps(dataset, step_count, episode_count)
    assert note in " ".join(dataset.notes)


@pytest.mark.parametrize("column", ["level", "valve"])
def test_missing_cell_after_gap_does_not_bridge_gap(column):
    frame = make_frame().drop([10, 11])
    frame.loc[12, column] = np.nan
    assert_steps(load_frame(frame), 35, 2)


def test_mostly_empty_column_is_rejected():
    frame = make_frame().assign(reward=[1.0, None, None, None] * 10)
    with pytest.raises(UserError, match=r"row 1, column 'reward'.*lacks 30 of 40"):
        load_frame(frame)


def test_text_categories_are_coded():
    frame = make_frame().assign(mode=["Heat", "cool ", "IDLE", "heat"] * 10, fan=["on", "off"] * 20)
    dataset = load_frame(frame, observation=["mode", "fan"])
    assert read_shard(dataset)["observation"][:4].tolist() == [[1, 1], [0, 0], [2, 1], [1, 0]]


def test_later_table_keeps_roles_and_category_codes():
    schema = load_frame(make_frame().assign(mode=["cool", "heat"] * 20), observation="mode").table_schema
    assert read_shard(load_dataset(make_frame().assign(mode="heat"), None, schema))["observation"][0] == 1
    with pytest.raises(UserError, match="'idle' in row 0, column 'mode'"):
        load_dataset(make_frame().assign(mode="idle"), None, schema)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"action_bounds": (0, 2)}, Box(0, 2, (1,), np.float64)),
        ({"action": "gear", "action_bounds": {"gear": ["0", "5"]}}, Discrete(6)),
        ({"action": "gear", "action_type": "continuous"}, Box(1, 2, (1,), np.float64)),
        ({"action": ["valve", "fan"]}, Tuple([Box(0, 6 / 7, (1,), np.float64), Discrete(2)])),
    ],
)
def test_action_space_follows_stated_bounds_and_types(columns, expected):
    dataset = load_frame(make_frame().assign(gear=[1, 2] * 20, fan=["on", "off"] * 20), **columns)
    assert (dataset.action_space, dataset.num_steps) == (expected, 39)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"action_bounds": (0, 0.5)}, "row 4, column 'valve' of the DataFrame is outside action_bounds"),
        ({"action_bounds": (1, 0)}, "low < high"),
        ({"action_type": "discrete"}, "row 1, column 'valve' of the DataFrame is not an integer"),
        ({"exogenous": "level"}, "both observation and exogenous"),
        ({"observation": "stamp"}, "has the type Datetime"),
    ],
)
def test_inconsistent_columns_are_rejected(columns, message):
    with pytest.raises(UserError, match=message):
        load_frame(make_frame(), **columns)


def test_exogenous_columns_follow_observation_columns():
    dataset = load_dataset(make_frame().assign(price=7, rain=8), {"exogenous": ["rain", "price"], **COLUMNS})
    assert read_shard(dataset)["observation"][1].tolist() == [1.5, 8, 7]
    assert (dataset.observation_names, dataset.exogenous_columns) == (("level", "rain", "price"), (1, 2))


@pytest.mark.parametrize("data", [make_frame(), {"observation": np.arange(40), "action": np.arange(39) / 2}])
def test_log_without_reward_has_zero_rewards(data):
    dataset = load_dataset(data, None if isinstance(data, dict) else COLUMNS)
    assert (dataset.has_rewards, dataset.num_steps) == (False, 39)
    assert not read_shard(dataset)["reward"].any()


def test_footer_in_time_column_does_not_hide_reversed_order(tmp_path):
    lines = make_frame()[::-1].to_csv(index=False).splitlines()
    with pytest.raises(UserError, match="'End of export' in row 42, column 'stamp'"):
        load_lines(tmp_path, [*lines, "End of export"])
