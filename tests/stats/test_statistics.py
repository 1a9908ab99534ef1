import contextlib
import csv
import io
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import worldmodel_rl
from support import load_example_main, read_metrics
from toy_envs import Counter
from worldmodel_rl import Event, Statistic, UserError
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.stats.event_log import EventLog
from worldmodel_rl.stats.step_statistics import EventIndex, StepRecord, StepStatistics
from worldmodel_rl.stats.value_summary import ValueSummary
from worldmodel_rl.stats.writers import ConsoleTable


class Sale(Event):
    item: str
    price: float

    statistics: ClassVar = {
        "count": Statistic(),
        "best_basket": Statistic("price", step=sum, episode=max, epoch=min),
        "distinct_items": Statistic("item", episode=None, epoch=lambda items: len(set(items))),
    }


def make_sales_info(*prices):
    info = {}
    for price in prices:
        info = Sale(f"item {price}", price).raised_in(info)
    return info


def test_events_are_reduced_by_step_then_episode_then_epoch():
    statistics = StepStatistics(Box(0, 9, ()), Discrete(2, start=5), max_episode_steps=2, clips_rewards=True)

    def add_step(reward, done, info, action=5):
        statistics.add_steps([np.array([action])], [np.array([reward])], [StepRecord(0, reward, done, info)])

    statistics.start_episode(0, make_sales_info(1))
    add_step(3, False, make_sales_info(2, 3))
    add_step(4, False, make_sales_info(4), action=6)  # Reaches max_episode_steps.
    statistics.start_episode(0, {})
    add_step(0, True, {})
    statistics.start_episode(0, make_sales_info(9, 2))
    add_step(1, True, {})
    assert statistics.pop_metrics() == pytest.approx(
        {
            "steps": 4,
            "cut_episodes": 1,
            "episodes": 3,
            "return": 8 / 3,
            "length": 4 / 3,
            "processed/return": 1,
            "events/Sale/count": 2,
            "events/Sale/best_basket": 5,
            "events/Sale/distinct_items": 5,
            "action/share_of_5": 0.75,
            "action/share_of_6": 0.25,
            "observation/mean": 2,
            "observation/std": 2.5**0.5,
            "observation/min": 0,
            "observation/max": 4,
        }
    )
    assert statistics.pop_metrics() == {"steps": 0, "episodes": 0}


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=3), min_size=1, max_size=600))
def test_std_is_accurate_for_large_mean_and_any_batching(batches):
    summary = ValueSummary(Dict(x=Box(-np.inf, np.inf, (), np.float64)), "observation")
    for batch in batches:
        summary.add([1e9 + np.array(batch)])
    assert summary.pop_metrics()["observation/x/std"] == pytest.approx(
        np.concatenate(batches).std(), abs=1e-6
    )


def test_event_rejects_value_of_wrong_type():
    with pytest.raises(UserError, match=r"Sale\.price must be a scalar float, got 'expensive'"):
        Sale("hat", "expensive").values()


def test_event_rejects_unsupported_field_type():
    with pytest.raises(UserError, match="must have type bool, int, float or str"):
        type("InvalidEvent", (Event,), {"__annotations__": {"items": list}})


def test_event_log_escapes_spreadsheet_formulas(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2", "a\t=b\n=c", 'say "hi";=1']
    for text in texts:
        EventLog(tmp_path).write("real", EventIndex(0, 1, 2), Sale(text, -3.0))
    with (tmp_path / "Sale.tsv").open(newline="") as file:
        header, *rows = csv.reader(file, "excel-tab")
    assert header == ["phase", "env", "episode", "step", "item", "price"]
    assert [row[4] for row in rows] == ["'=1+1", "' @SUM(A1)", "'-2", *texts[3:]]
    assert {row[5] for row in rows} == {"-3.0"}


def test_console_table_escapes_control_characters(capsys):
    ConsoleTable().write({"a\x1b[2J": 1.5})
    assert "| a\\x1b[2J | 1.5 |" in capsys.readouterr().out


@pytest.fixture(scope="module")
def events_example(tmp_path_factory):
    directory = tmp_path_factory.mktemp("events_example")
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        run = load_example_main("events_and_writers")(directory)
    return SimpleNamespace(directory=directory, results=run.results, output=stdout.getvalue())


def test_console_table_prints_event_metrics(events_example):
    assert "| real/events/Wobble/worst " in events_example.output


def test_evaluation_events_are_separate_from_training_events(events_example):
    with (events_example.directory / "events" / "Wobble.tsv").open(newline="") as file:
        rows = list(csv.DictReader(file, dialect="excel-tab"))
    eval_degrees = [float(row["degrees"]) for row in rows if row["phase"] == "eval"]
    metrics = events_example.results["evaluations"][0]["statistics"]
    assert metrics["events/Wobble/worst"] == max(eval_degrees)
    assert metrics["events/Wobble/per_episode"] * metrics["episodes"] == len(eval_degrees) < len(rows)


def test_epoch_metrics_include_speed_gradient_and_observation_statistics(events_example):
    expected = {"real/steps_per_second", "real_ppo/gradient_norm", "real/observation/2/std"}
    assert expected < read_metrics(events_example.directory)[-1].keys()


def test_video_every_epochs_writes_video(events_example):
    assert [path.name for path in (events_example.directory / "videos").iterdir()] == ["epoch2-0.mp4"]


def test_profile_epoch_writes_trace(events_example):
    assert list((events_example.directory / "eval_metrics").rglob("*.xplane.pb"))


class ActionSelected(Event):
    action: int


class EventPolicy(ActorCritic):
    def events(self, features, decision):
        return [(decision.action == 1, ActionSelected(decision.action))]


@pytest.fixture(scope="module")
def event_policy_metrics(tmp_path_factory):
    directory = tmp_path_factory.mktemp("event_policy")
    worldmodel_rl.train(
        lambda: Counter((4,)),
        directory,
        "rlmf_tiny",
        actor_critic=EventPolicy,
        wrappers={"type": "TransformReward", "func": lambda reward: 10 * reward},
        clip_rewards=True,
        eval_batch_size=0,
    )
    return read_metrics(directory)[0]


def test_unwrapped_wrapped_and_processed_returns_are_separate(event_policy_metrics):
    assert event_policy_metrics["real/unwrapped/return"] == 10
    assert event_policy_metrics["real/return"] == 100
    assert event_policy_metrics["real/processed/return"] == 4


def test_policy_events_are_aggregated(event_policy_metrics):
    expected_count = 4 * event_policy_metrics["real/action/share_of_1"]
    assert event_policy_metrics["real/events/ActionSelected/per_episode"] == pytest.approx(expected_count)
    assert event_policy_metrics["real/events/ActionSelected/action"] == 1
