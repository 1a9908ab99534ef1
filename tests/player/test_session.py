"""Tests of `PlaySession` through the window's event loop and the `play` command."""

import contextlib

import av
import pygame
import pytest

from worldmodel_rl.cli.main import main
from worldmodel_rl.player import window
from worldmodel_rl.player.open_session import open_play_session


def post_key_presses(*key_names):
    for name in key_names:
        for event_type in (pygame.KEYDOWN, pygame.KEYUP):
            pygame.event.post(pygame.event.Event(event_type, key=pygame.key.key_code(name)))


@pytest.fixture(scope="module")
def session(corridor_run):
    with open_play_session(
        output_dir=corridor_run.directory,
        model_dir=None,
        policy_dir=None,
        hparams_set=None,
        overrides={"rl_env_name": "toy_envs:Corridor-v0"},
        use_real_env=True,
        use_simulator=True,
    ) as play_session:
        yield play_session


@pytest.fixture
def frames(session, monkeypatch):
    """The event loop of a headless window, at the start of an episode."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    window.require_display()
    session.reset()
    with contextlib.closing(window.run_window(session, zoom=1, fps=1000)) as event_loop:
        yield event_loop


@pytest.fixture
def step_with_keys(session, frames):
    """A function that presses keys, runs until the next step, and returns both observations."""

    def run_step(*key_names):
        post_key_presses(*key_names)
        next(frames)
        return session.observations["real"], session.observations["simulated"]

    return run_step


@pytest.fixture
def headless_command(corridor_run, tmp_path, monkeypatch):
    """The arguments of `play` in the simulator, in an environment without a display."""
    for name in ("SDL_VIDEODRIVER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    pygame.display.quit()
    return ["play", f"--output_dir={corridor_run.directory}", "--nosim_and_real", f"--video_dir={tmp_path}"]


def test_action_keys_step_real_env_and_simulator(session, step_with_keys):
    observations = [step_with_keys(*keys) for keys in (["d"], ["d"], [], ["a"])]
    assert observations == [(11, 11), (12, 12), (12, 12), (11, 11)]
    assert session.format_status() == "Step 4, real return -4, simulated return -4"


def test_x_key_syncs_simulator_to_real_env(session, step_with_keys):
    step_with_keys("d")
    session._simulator.step(1)
    assert step_with_keys() == (11, 12)
    assert step_with_keys("x") == (11, 11)


def test_p_key_enables_policy_actions(step_with_keys):
    step_with_keys("d")
    assert step_with_keys("p") == (12, 12)


def test_r_key_starts_new_episode_with_policy_still_enabled(step_with_keys):
    step_with_keys("d")
    step_with_keys("p")
    assert step_with_keys("r") == (11, 11)


def test_escape_key_ends_event_loop(frames):
    next(frames)
    post_key_presses("escape")
    assert list(frames) == []


def test_play_fails_without_display(headless_command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(headless_command)
    assert "no display" in capsys.readouterr().err


def test_dry_run_records_video_without_display(headless_command, tmp_path, capsys):
    main([*headless_command, "--dry_run", "--epoch=2"])
    assert "simulated return" in capsys.readouterr().out
    with av.open(str(tmp_path / "play-0.mp4")) as video:
        assert len(list(video.decode(video=0))) == 10
