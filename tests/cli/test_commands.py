"""Tests of the command-line interface."""

import json
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import REPOSITORY_ROOT, run_python
from toy_envs import Corridor
from worldmodel_rl.cli.main import main
from worldmodel_rl.config.hparams import SETTINGS
from worldmodel_rl.config.setting import Group
from worldmodel_rl.learners.registry import LEARNERS
from worldmodel_rl.models.registry import MODEL_FAMILIES
from worldmodel_rl.replay.buffer import ReplayBuffer


@pytest.mark.slow
def test_killed_run_resumes_to_exact_budget_with_consistent_logs(tmp_path):
    command = [
        REPOSITORY_ROOT / "scripts" / "trainer_model_based.py",
        f"--output_dir={tmp_path}",
        "--loop_hparams_set=rlmb_tiny",
        "--loop_hparams=rl_env_name=toy_envs:FatalCorridor-v0",
        "--loop_hparams=num_real_env_frames=300, epochs=3, eval_world_model=false",
    ]
    assert run_python(*command, DIE_AT_STEP="151").returncode == -signal.SIGKILL
    stored_steps = (tmp_path / "data" / "steps.log").read_bytes()
    # Simulates metrics written after the last checkpoint: one complete line and one partial line.
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"epoch": 2, "real_steps": 200}\n{"epo')

    resumed = run_python(*command)
    assert (resumed.returncode, resumed.stderr) == (0, "")
    assert "Resuming after epoch 1 with 150 stored real steps." in resumed.stdout
    assert "\r" not in resumed.stdout
    assert (tmp_path / "data" / "steps.log").read_bytes().startswith(stored_steps)
    replay = ReplayBuffer(tmp_path / "data", Corridor.observation_space, Corridor.action_space)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["epoch"], line["real_steps"]) for line in lines] == [(1, 100), (2, 200), (3, 300)]
    assert (replay.num_steps, len(replay.episodes)) == (300, sum(line["real/episodes"] for line in lines))
    accumulator = EventAccumulator(str(tmp_path / "eval_metrics")).Reload()
    assert [event.step for event in accumulator.Scalars("epoch")] == [100, 200, 300]

    evaluated = run_python(
        "-m", "worldmodel_rl", "evaluate", f"--output_dir={tmp_path}", "--eval_batch_size=3"
    )
    assert "over 3 episodes" in evaluated.stdout


def test_help_does_not_import_tensorflow():
    result = run_python("-X", "importtime", "-m", "worldmodel_rl", "--help")
    assert "train-model-free" in result.stdout
    assert "tensorflow" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "--loop_hparam=game=pong"], "Did you mean '--loop_hparams'"),
        (["train", "--loop_hparams=game=brekout"], "'brekout'. Did you mean 'breakout'"),
        (["train", "--loop_hparams_set=rlmb_tiney"], "Did you mean 'rlmb_tiny'"),
        (["train", "--loop_hparams=game=pong,", "seed=1"], "Unexpected argument 'seed=1'"),
        (["train-model-free", "--hparams_set=rlmb_tiny"], "is model-based"),
        (["train", "--loop_hparams=game=pong,generative_model=object_slot"], "Did you mean 'object_slots'"),
        (["train", "--loop_hparams=game=pong,base_algo=sac"], "Unknown base_algo 'sac'"),
        (["evaluate"], "No trained policy"),
    ],
)
def test_user_error_prints_one_line_and_writes_nothing(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, f"--output_dir={tmp_path / 'run'}"])
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_hparams_lists_named_sets(capsys):
    main(["hparams"])
    assert "rlmf_tiny" in capsys.readouterr().out


def test_hparams_prints_value_unit_and_description(capsys):
    main(["hparams", "rlmb_pixels", "--loop_hparams=seed=3"])
    output = capsys.readouterr().out
    assert "num_real_env_frames = 100000  [agent steps]\n    Total budget" in output
    assert "seed = 3" in output


def test_hparams_prints_each_setting_under_its_group(capsys):
    main(["hparams", "rlmb_pixels"])
    for group, section in zip(Group, capsys.readouterr().out.split("\n\n"), strict=True):
        title, *lines = section.splitlines()
        assert title == f"# {group.value}"
        expected = [name for name, setting in SETTINGS.items() if setting.group is group]
        assert [line.split()[0] for line in lines[::2]] == expected


def test_hparams_lists_choices_from_registries(capsys, monkeypatch):
    monkeypatch.setitem(LEARNERS, "new_learner", LEARNERS["ppo"])
    main(["hparams", "--loop_hparams=base_algo=new_learner"])
    output = capsys.readouterr().out
    assert f"One of: {', '.join(LEARNERS)}." in output
    assert f"One of: {', '.join(MODEL_FAMILIES)}." in output


def test_hparams_rejects_unregistered_model(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["hparams", "--loop_hparams=generative_model=object_slot"])
    assert "Did you mean 'object_slots'" in capsys.readouterr().err
