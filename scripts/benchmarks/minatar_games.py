"""Registers MinAtar's games (Young and Tian 2019), which need `pip install minatar`."""

from minatar.gym import register_envs

register_envs()
