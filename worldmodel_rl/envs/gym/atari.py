"""Atari games under the Atari 100k protocol (Kaiser et al. 2020)."""

from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py import roms

from worldmodel_rl.core.errors import make_unknown_name_error

FRAME_SKIP = 4
MAX_EPISODE_FRAMES = 108_000
STICKY_PROBABILITY = 0.25


def get_game_id(name: str) -> str:
    """Returns the ROM id for `name`, ignoring case and punctuation: `Ms Pac-Man` gives `ms_pacman`."""
    game_ids = {_normalize_name(game_id): game_id for game_id in roms.get_all_rom_ids()}
    if _normalize_name(name) not in game_ids:
        raise make_unknown_name_error("game", name, game_ids.values())
    return game_ids[_normalize_name(name)]


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


class AtariEnv(gymnasium.Env[np.ndarray, np.int64]):
    """An Atari game with a frame skip of 4, max-pooled over two frames. An episode is a full game."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}  # noqa: RUF012
    render_mode = "rgb_array"
    _max_episode_steps = MAX_EPISODE_FRAMES // FRAME_SKIP

    def __init__(self, game: str, max_num_noops: int = 30, sticky_actions: bool = False) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._ale = ale_py.ALEInterface()
        self._ale.setFloat("repeat_action_probability", STICKY_PROBABILITY if sticky_actions else 0.0)
        self._ale.setInt("max_num_frames_per_episode", MAX_EPISODE_FRAMES)
        game_id = get_game_id(game)
        self._rom_path = str(roms.get_rom_path(game_id))
        if not self._ale.isSupportedROM(self._rom_path):
            raise make_unknown_name_error("one-player game", game, set(roms.get_all_rom_ids()) - {game_id})
        self._ale.loadROM(self._rom_path)
        self._actions = self._ale.getMinimalActionSet()
        self._max_num_noops = max_num_noops
        self._frames = np.zeros([2, *self._ale.getScreenDims(), 3], np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, self._frames.shape[1:], np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(self._actions))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._ale.setInt("random_seed", int(self.np_random.integers(2**31)))
            self._ale.loadROM(self._rom_path)
        self._ale.reset_game()
        noop_count = self.np_random.integers(self._max_num_noops) + 1 if self._max_num_noops else 0
        for _ in range(noop_count):
            self._ale.act(ale_py.Action.NOOP)
            if self._ale.game_over():
                self._ale.reset_game()
        self._frames[:] = self._ale.getScreenRGB()
        return self.render(), {"lives": self._ale.lives()}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = 0.0
        for remaining_frames in reversed(range(FRAME_SKIP)):
            reward += self._ale.act(self._actions[int(action)])
            if remaining_frames < len(self._frames):
                self._ale.getScreenRGB(self._frames[remaining_frames])
        terminated = self._ale.game_over(with_truncation=False)
        truncated = self._ale.game_truncated()
        return self.render(), reward, terminated, truncated, {"lives": self._ale.lives()}

    def get_action_meanings(self) -> list[str]:
        """Returns the ALE name of each action, such as "UPFIRE"."""
        return [action.name for action in self._actions]

    def render(self) -> np.ndarray:
        return np.maximum(self._frames[0], self._frames[1])
