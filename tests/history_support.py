"""Small logs of linear plants, as replay buffers."""

import numpy as np
from gymnasium.spaces import Box

from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.replay.buffer import ReplayBuffer


def make_replay(observations, actions, episode_length=None):
    """`actions[t]` is taken on `observations[t]`. The rows count as logged data."""
    spaces = (
        Box(-np.inf, np.inf, observations.shape[1:], np.float64),
        Box(-1, 1, actions.shape[1:], np.float64),
    )
    replay = ReplayBuffer(None, *spaces)
    is_first = np.arange(len(observations)) % (episode_length or len(observations)) == 0
    rows = {"observation": observations, "action": np.roll(actions, 1, axis=0), "first": is_first, "env": -1}
    replay.append(replay.make_rows(len(observations), rows))
    return replay, *spaces


def make_series(observations, actions):
    replay, *spaces = make_replay(observations, actions)
    encoder = VectorEncoder(*spaces)
    encoder.fit(replay)
    return encoder.make_time_series(replay, encoder.encode_replay(replay))


def simulate_tank(step_count, seed, *, dead_time=0, sensor_std=0.0, process_std=0.0):
    """Returns observations and actions of level = 0.9 * level + 0.5 * the action `dead_time` steps ago."""
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-1, 1, [step_count, 1])
    levels = np.zeros([step_count, 1])
    for t in range(step_count - 1):
        inflow = actions[t - dead_time] if t >= dead_time else 0
        levels[t + 1] = 0.9 * levels[t] + 0.5 * inflow + rng.normal(0, process_std)
    return levels + rng.normal(0, sensor_std, levels.shape), actions
