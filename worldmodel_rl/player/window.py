"""The pygame window and keyboard input of a `PlaySession`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.player.session import PlaySession
from worldmodel_rl.stats.video import VideoWriter

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

_DRY_RUN_STEPS = 10
_HEADLESS_DRIVERS = ("dummy", "offscreen")
_MIN_FRAME_SIDE = 80  # Smaller frames are scaled up to this many pixels before the zoom is applied.
_MAX_SCREEN_FRACTION = 0.9
_AUTOPLAY_KEY = "p"
_SINGLE_STEP_KEY = "z"
_QUIT_KEY = "escape"


def require_display() -> None:
    """Initializes the display, and raises `UserError` if there is none.

    SDL silently falls back to a headless driver, which is accepted only if `SDL_VIDEODRIVER` is set.
    """
    with contextlib.suppress(pygame.error):
        pygame.display.init()
        if pygame.display.get_driver() not in _HEADLESS_DRIVERS or os.environ.get("SDL_VIDEODRIVER"):
            return
    raise UserError("There is no display. Use --dry_run to take a few random actions without one.")


def run_window(session: PlaySession, zoom: float, fps: float) -> Iterator[np.ndarray]:
    """Runs the event loop at `fps` until the window is closed, and yields the frame after each step."""
    screen = pygame.display.set_mode(_compute_window_size(session.render_frame(), zoom))
    clock = pygame.Clock()
    held_keys: set[str] = set()
    toggles = {_AUTOPLAY_KEY: False, _SINGLE_STEP_KEY: False}
    commands = {"x": session.sync_simulator, "r": session.reset}
    try:
        while True:
            surface = pygame.surfarray.make_surface(session.render_frame().swapaxes(0, 1))
            screen.blit(pygame.transform.scale(surface, screen.get_size()), (0, 0))
            pygame.display.set_caption(session.format_status())
            pygame.display.flip()
            clock.tick(fps)
            # A key that is pressed and released between two steps still applies to one step.
            pressed_keys = _poll_keys(held_keys)
            if _QUIT_KEY in pressed_keys:
                return
            toggles = {key: is_enabled != (key in pressed_keys) for key, is_enabled in toggles.items()}
            for key in pressed_keys & commands.keys():
                commands[key]()
            if not pressed_keys & {*commands, *toggles} and (pressed_keys or not toggles[_SINGLE_STEP_KEY]):
                action = session.get_policy_action() if toggles[_AUTOPLAY_KEY] else None
                if action is None:
                    action = session.keymap.get_action(held_keys | pressed_keys)
                session.step(action)
                yield session.render_frame()
    finally:
        pygame.display.quit()


def run_random_steps(session: PlaySession) -> Iterator[np.ndarray]:
    """Takes a few random actions without a window, and yields the frame after each step."""
    action_space = session.keymap.action_space
    action_space.seed(0)
    for _ in range(_DRY_RUN_STEPS):
        session.step(action_space.sample())
        yield session.render_frame()


def consume_frames(frames: Iterator[np.ndarray], video_dir: Path | None, fps: float) -> Path | None:
    """Exhausts `frames`. If `video_dir` is given, writes them to a video there and returns its path."""
    if video_dir is None:
        for _ in frames:
            pass
        return None
    with contextlib.closing(VideoWriter(video_dir, "play", fps)) as video:
        for frame in frames:
            video.add_frame(frame)
    return video.path


def _poll_keys(held_keys: set[str]) -> set[str]:
    """Updates `held_keys` in place and returns the newly pressed keys. Closing the window is the quit key."""
    pressed_keys = set()
    for event in pygame.event.get():
        if event.type == pygame.QUIT:
            pressed_keys.add(_QUIT_KEY)
        elif event.type == pygame.KEYDOWN:
            pressed_keys.add(pygame.key.name(event.key))
            held_keys.add(pygame.key.name(event.key))
        elif event.type == pygame.KEYUP:
            held_keys.discard(pygame.key.name(event.key))
    return pressed_keys


def _compute_window_size(frame: np.ndarray, zoom: float) -> list[int]:
    frame_size = np.array(frame.shape[1::-1])  # [width, height]
    max_scale = _MAX_SCREEN_FRACTION * np.min(pygame.display.get_desktop_sizes()[0] / frame_size)
    scale = min(zoom * max(1, _MIN_FRAME_SIDE / frame_size.max()), max_scale)
    return [max(1, round(side)) for side in frame_size * scale]
