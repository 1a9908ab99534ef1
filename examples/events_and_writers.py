"""Emits typed events from an env, and logs them as metrics, a console table and a TSV file.

The run also records a video of an episode, and traces an epoch for TensorBoard's profiler.

    python examples/events_and_writers.py runs/events
"""

import sys
from typing import Any, ClassVar

import gymnasium

import worldmodel_rl
from worldmodel_rl import Event, Statistic


class Wobble(Event):
    """The pole leans by more than five degrees."""

    side: str
    degrees: float

    statistics: ClassVar = {"per_episode": Statistic(), "worst": Statistic("degrees", episode=max, epoch=max)}


class PoleAngleMonitor(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds `Wobble` events to the step's info."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if abs(degrees := 57.3 * observation[2]) > 5:
            info = Wobble("right" if degrees > 0 else "left", abs(degrees)).raised_in(info)
        return observation, reward, terminated, truncated, info


def main(directory: str) -> worldmodel_rl.Run:
    """Trains for a few seconds."""
    return worldmodel_rl.train(
        "CartPole-v1",
        directory,
        "rlmf_tiny",
        wrappers=PoleAngleMonitor,
        writers={"type": "ConsoleTable", "only": "^real/(events|return)"},
        video_every_epochs=2,
        profile_epoch=2,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
