import dataclasses

from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.runs.run_spec import RunSpec, StageBoundary
from worldmodel_rl.runs.schedule import compute_epoch_end_steps, extend_schedule, make_schedule


def make_run_spec(budget, logged_steps=0, **overrides):
    hparams = HParams(num_real_env_frames=budget, real_batch_size=1).replace(overrides)
    return make_schedule(RunSpec(hparams, Discrete(2), Discrete(2), logged_steps=logged_steps))


def test_schedule_splits_steps_evenly():
    assert compute_epoch_end_steps(make_run_spec(10, epochs=3)) == [3, 6, 10]


def test_schedule_uses_whole_rollouts():
    run_spec = make_run_spec(100, epochs=2, model_free=True, real_ppo_epoch_length=32)
    assert compute_epoch_end_steps(run_spec) == [64, 100]


def test_schedule_puts_logged_steps_first():
    assert compute_epoch_end_steps(make_run_spec(25, logged_steps=100)) == [25, 50, 75, 100, 112, 125]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 300), st.integers(1, 300), st.integers(1, 300), st.none() | st.integers(1, 50))
def test_extended_schedule_keeps_stage_boundaries_and_has_no_empty_epoch(
    logged_steps, budget, added_steps, epochs
):
    run_spec = make_run_spec(budget, logged_steps, epochs=epochs)
    initial_ends = compute_epoch_end_steps(run_spec)
    hparams = run_spec.hparams.replace({"num_real_env_frames": budget + added_steps})
    completed = StageBoundary(initial_ends[-1], len(initial_ends))
    ends = compute_epoch_end_steps(extend_schedule(dataclasses.replace(run_spec, hparams=hparams), completed))
    assert ends == sorted(set(ends) - {0})
    assert ends[: len(initial_ends)] == initial_ends
    assert logged_steps in [0, *ends]
    assert initial_ends[-1] == logged_steps + budget
    assert ends[-1] == logged_steps + budget + added_steps
