"""The schedule, the log reader and the policy replacement of an online run."""

import contextlib
import dataclasses
import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.deploy.agent import Agent
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.builders import make_encoder, make_policy
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.run_spec import AddedLog, RunSpec, StageBoundary
from worldmodel_rl.runs.schedule import add_log_stage, compute_epoch_end_steps
from worldmodel_rl.training.online.live_policy import LivePolicy
from worldmodel_rl.training.online.policy_snapshot import PolicyInput, PolicyTracer
from worldmodel_rl.training.online.schedule import replace_epoch_end_steps

SPACES = (Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,)))


def run_step(policy, *fields):
    with policy.run_step(PolicyInput(*fields)) as (_, output):
        return output


def randomize_weights(bundle, rng):
    for variable in bundle.policy.trainable_variables:
        variable.assign(rng.normal(0, 0.1, variable.shape))


def make_bundle(spaces=SPACES, **overrides):
    run_spec = RunSpec(HParams().replace(overrides), *spaces)
    encoder = make_encoder(run_spec)
    return PolicyBundle(run_spec, encoder, make_policy(run_spec, encoder))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from([0, 100]), st.lists(st.integers(1, 500), min_size=1, max_size=8))
def test_stored_schedule_reproduces_the_epoch_ends(logged_steps, epoch_lengths):
    stages = (StageBoundary(logged_steps, 2),) if logged_steps else ()
    hparams = HParams().replace({"real_batch_size": 1})
    run_spec = RunSpec(hparams, *SPACES, logged_steps=logged_steps, stages=stages)
    end_steps = [50, 100] if logged_steps else []
    for steps in itertools.accumulate(epoch_lengths):
        end_steps.append(logged_steps + steps)
        run_spec = replace_epoch_end_steps(run_spec, end_steps)
        assert compute_epoch_end_steps(run_spec) == end_steps


def test_stored_schedule_keeps_a_log_that_was_added_between_real_steps():
    run_spec = RunSpec(HParams().replace({"real_batch_size": 1}), *SPACES)
    run_spec = replace_epoch_end_steps(run_spec, [64, 130])
    run_spec = dataclasses.replace(run_spec, logged_steps=200, added_logs=(AddedLog(130, 200, ""),))
    run_spec = replace_epoch_end_steps(
        add_log_stage(run_spec, StageBoundary(130, 2)), [64, 130, 230, 330, 400]
    )
    assert compute_epoch_end_steps(run_spec) == [64, 130, 230, 330, 400]
    assert run_spec.hparams.num_real_env_frames == 200


@pytest.fixture
def log_and_reader(tmp_path):
    """The content of a log of 20 rows, its emptied file, and a buffer that reads that file."""
    with contextlib.closing(ReplayBuffer(tmp_path, *SPACES)) as writer:
        writer.append(writer.make_rows(20, {"first": np.arange(20) == 0, "reward": np.arange(20)}))
    path = tmp_path / "steps.log"
    content = path.read_bytes()
    with (
        path.open("wb", buffering=0) as file,
        contextlib.closing(ReplayBuffer(tmp_path, *SPACES, writable=False)) as reader,
    ):
        yield content, file, reader


def test_reader_waits_for_partially_written_records(log_and_reader):
    content, file, reader = log_and_reader
    for byte in content:
        file.write(bytes([byte]))
        reader.index_external_rows()
    assert reader["reward"].tolist() == list(range(20))


def test_reader_reports_a_corrupt_record(log_and_reader):
    content, file, reader = log_and_reader
    file.write(bytes(8) + content[8:])
    with pytest.raises(UserError, match="corrupt at byte 0"):
        reader.index_external_rows()


@pytest.mark.parametrize("overrides", [{"model_history_length": 4}, {"policy_memory_size": 8}])
def test_policy_loaded_within_an_episode_acts_as_if_it_had_seen_the_episode(overrides):
    bundle = make_bundle(model_xla=False, **overrides)
    rng = np.random.default_rng(0)
    randomize_weights(bundle, rng)
    agent = Agent(bundle)
    with contextlib.closing(LivePolicy()) as policy:
        policy.load_policy(PolicyTracer(make_bundle()).take_snapshot(0.0, 0.0))
        for index in range(12):
            if index == 9:
                policy.load_policy(PolicyTracer(bundle).take_snapshot(0.0, 0.0))
            observation = rng.normal(size=2).astype(np.float32)
            last_action = rng.uniform(-1, 1, 1).astype(np.float32)
            is_first = index in (0, 6)
            if is_first:
                agent.reset()
            expected_action = agent.act(observation, 0.5, True, last_action=last_action)
            output = run_step(policy, [observation], [last_action], 0.5, is_first, 0.0, 0)
            if index >= 9:
                np.testing.assert_allclose(output.policy_action[0], expected_action, atol=1e-5)


def test_new_weights_take_effect_in_a_graph_that_is_already_loaded():
    bundle = make_bundle()
    tracer = PolicyTracer(bundle)
    agent = Agent(bundle)
    rng = np.random.default_rng(0)
    observation = np.ones(2, np.float32)
    with contextlib.closing(LivePolicy()) as policy:
        for _ in range(4):
            randomize_weights(bundle, rng)
            policy.load_policy(tracer.take_snapshot(0.0, 0.0))
            output = run_step(policy, [observation], [np.zeros(1, np.float32)], 0.0, True, 0.0, 0)
            expected_action = agent.act(observation, deterministic=True)
            np.testing.assert_allclose(output.policy_action[0], expected_action, atol=1e-5)


@pytest.mark.slow
def test_object_policy_runs_and_returns_the_preprocessed_frame():
    spaces = (Box(0, 255, (32, 32, 3), np.uint8), Discrete(3))
    bundle = make_bundle(spaces, generative_model="object_slots", resize_height_factor=2)
    with contextlib.closing(LivePolicy()) as policy:
        policy.load_policy(PolicyTracer(bundle).take_snapshot(0.0, 0.0))
        output = run_step(policy, [np.full((32, 32, 3), 7, np.uint8)], [np.int64(0)], 0.0, True, 0.0, 0)
    np.testing.assert_array_equal(output.stored_observation[0], np.full((16, 32, 3), 7))


def test_exploration_replaces_only_the_exploratory_action():
    with contextlib.closing(LivePolicy()) as policy:
        policy.load_policy(PolicyTracer(make_bundle()).take_snapshot(0.0, 1.0))
        zeros = ([np.zeros(2, np.float32)], [np.zeros(1, np.float32)])
        outputs = [run_step(policy, *zeros, 0.0, True, 0.0, seed) for seed in range(50)]
    assert np.ptp([output.policy_action for output in outputs]) == 0
    assert np.ptp([output.exploratory_action for output in outputs]) > 1.5
