"""The episode metrics of an epoch's training steps, under `real/` and `logged/`.

They are computed from the replay buffer only, because it also holds the steps that an interrupted process
took in the same epoch. Test and evaluation episodes never enter the replay buffer: `test/` comes from the
`StepStatistics` of the test episodes, and `eval/` from `Evaluation`.
"""

import numpy as np

from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.stats.metrics import Metrics, average_metrics

EPISODE_METRIC_NAMES = ("steps", "episodes", "return", "length")


def compute_episode_metrics(
    replay: ReplayBuffer, start_index: int, start_episode_index: int, *, clip_rewards: bool
) -> Metrics:
    """Summarizes the steps from row `start_index` and the completed episodes from `start_episode_index`.

    `return` and `length` are means over episodes, in the env's units, and are omitted if no episode ended.
    `reward_per_step` applies `clip_rewards`, so that it is comparable with `imagined/reward_per_step`.
    """
    step_indices = replay.get_step_indices(start_index, include_suspect=True)
    episodes = replay.episodes[start_episode_index:]
    metrics: Metrics = {"steps": len(step_indices), "episodes": len(episodes)}
    metrics |= average_metrics(
        [{"return": episode.episode_return, "length": episode.length} for episode in episodes]
    )
    if len(step_indices):
        rewards = replay["reward"][step_indices].astype(np.float64)
        metrics["reward_per_step"] = float(np.mean(np.sign(rewards) if clip_rewards else rewards))
    return metrics


def compute_callback_metrics(replay: ReplayBuffer, start_index: int) -> Metrics:
    """Returns the mean of each `callbacks/` column over the steps from row `start_index`."""
    step_indices = replay.get_step_indices(start_index, include_suspect=True)
    if not len(step_indices):
        return {}
    names = [name for name in replay.dtype.names or () if name.startswith("callbacks/")]
    return {name: float(np.mean(replay[name][step_indices])) for name in names}
