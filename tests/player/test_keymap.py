"""Tests of the mapping from keys to actions."""

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from worldmodel_rl.envs.gym.atari import AtariEnv
from worldmodel_rl.player.keymap import Keymap, find_nearest_allowed_action


def test_keymap_emulates_joystick_with_action_meanings():
    meanings = AtariEnv("pong").get_action_meanings()
    keymap = Keymap(Discrete(6), meanings)
    key_sets = [set(), {"d"}, {"a", "space"}, {"w", "d"}, {"1"}]
    expected = ["NOOP", "RIGHT", "LEFTFIRE", "RIGHT", "FIRE"]
    assert [meanings[keymap.get_action(keys)] for keys in key_sets] == expected


def test_keymap_selects_bounds_of_box():
    keymap = Keymap(Box(np.float32([-2, 1]), np.float32([2, np.inf])))
    assert keymap.get_action(set()).tolist() == [0, 1]
    assert keymap.get_action({"a", "w"}).tolist() == [-2, 2]


def test_masked_action_becomes_nearest_allowed_action():
    space = MultiDiscrete([4, 2], start=[5, 0])
    assert find_nearest_allowed_action(space, [7, 1], [1, 0, 0, 1, 1, 1]).tolist() == [8, 1]
