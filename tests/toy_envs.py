"""Small envs with known dynamics and optimal returns."""

import os
import signal

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

# Close to the minimum training that solves these envs.
QUICK_SETTINGS = {
    "epochs": 3,
    "model_train_steps": 400,
    "model_hidden_size": 32,
    "ppo_epochs_num": 25,
    "eval_batch_size": 4,
    "eval_world_model": False,
}
CORRIDOR_SETTINGS = QUICK_SETTINGS | {"eval_world_model": True}


class Counter(gymnasium.Env):
    """The observation and the reward are the step index. Episode lengths cycle through `lengths`."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, lengths=(3,), truncates=False):
        self.lengths = lengths
        self.truncates = truncates
        self.reset_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        self.length = self.lengths[self.reset_count % len(self.lengths)]
        self.reset_count += 1
        return np.float32([0]), {}

    def step(self, action):
        self.step_index += 1
        done = self.step_index == self.length
        observation = np.float32([self.step_index])
        return observation, self.step_index, done and not self.truncates, done and self.truncates, {}


class Corridor(gymnasium.Env):
    """Cells 10 to 15, actions -1 to 1. The reward is 10 at cell 15 and -1 elsewhere; the best return is 6."""

    observation_space = Discrete(6, start=10)
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 10
        self.step_index = 0
        return self.cell, {}

    def step(self, action):
        assert action in self.action_space
        self.cell = max(10, self.cell + int(action))
        self.step_index += 1
        return self.cell, 10.0 if self.cell == 15 else -1.0, self.cell == 15, self.step_index == 20, {}


class FatalCorridor(Corridor):
    """Sends SIGKILL to its own process at the step given by the environment variable `DIE_AT_STEP`."""

    total_steps = 0

    def step(self, action):
        self.total_steps += 1
        if self.total_steps == int(os.environ.get("DIE_AT_STEP", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class CoinFlip(gymnasium.Env):
    """Both coordinates increase by 1 with probability 0.3 (reward 5), and otherwise both decrease by 1."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-3, 3, 2)
        self.step_index = 0
        return np.float32(self.position), {}

    def step(self, action):
        moves_up = self.np_random.random() < 0.3
        self.position = self.position + (1 if moves_up else -1)
        self.step_index += 1
        return np.float32(self.position), 5.0 * moves_up, False, self.step_index == 3, {}


class CoinPicture(gymnasium.Env):
    """A square starts at the center and moves once: right with probability 0.3, and otherwise left."""

    observation_space = Box(0, 255, (8, 8), np.uint8)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.render_frame(3), {}

    def step(self, action):
        moves_right = self.np_random.random() < 0.3
        return self.render_frame(5 if moves_right else 1), float(moves_right), True, False, {}

    @staticmethod
    def render_frame(column):
        frame = np.full((8, 8), 40, np.uint8)
        frame[3:5, column : column + 2] = 200
        return frame


class Boiler(gymnasium.Env):
    """Pressure control with a setpoint of 101,500 Pa, and a valve action that has no upper bound.

    Observations are unbounded, unnormalized float64, have a constant column, and reuse one array.
    """

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(0, np.inf, (1,), np.float64)

    def __init__(self, reward_scale=1.0):
        self.observation = np.array([0.0, 273.15])
        self.reward_scale = reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation[0] = self.np_random.uniform(101_000, 102_000)
        self.step_index = 0
        return self.observation, {}

    def step(self, action):
        assert action in self.action_space
        self.observation[0] += 50 * min(action[0], 10) - 0.3 * (self.observation[0] - 101_000)
        self.step_index += 1
        reward = -self.reward_scale * abs(self.observation[0] - 101_500) / 500
        return self.observation, reward, False, self.step_index == 20, {}


class Catch(gymnasium.Env):
    """Channels-first float frames of a falling ball. The reward is 1 for a catch and -1 for a miss."""

    observation_space = Box(0.0, 1.0, (3, 24, 30))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball = [1, int(self.np_random.integers(2, 27))]
        self.paddle = 14
        return self.render_frame(), {}

    def step(self, action):
        self.paddle = int(np.clip(self.paddle + 2 * (action - 1), 2, 26))
        self.ball[0] += 2
        terminated = self.ball[0] == 19
        reward = (1.0 if abs(self.ball[1] - self.paddle) <= 3 else -1.0) if terminated else 0.0
        return self.render_frame(), reward, terminated, False, {}

    def render_frame(self):
        frame = np.full((3, 24, 30), 0.1, np.float32)
        frame[0, self.ball[0] : self.ball[0] + 2, self.ball[1] : self.ball[1] + 2] = 1.0
        frame[1, 22:24, self.paddle - 2 : self.paddle + 4] = 1.0
        return frame


class Rain(gymnasium.Env):
    """Grayscale frames without a channel axis, of a paddle and six drops that fall at two speeds.

    Step number `failure_step` raises `ConnectionError`.
    """

    observation_space = Box(0, 255, (32, 40), np.uint8)
    action_space = Discrete(3)

    def __init__(self, failure_step=None):
        self.total_steps = 0
        self.failure_step = failure_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drops = self.np_random.integers(0, 24, 6)
        self.paddle = 20
        return self.render_frame(), {}

    def step(self, action):
        self.total_steps += 1
        if self.total_steps == self.failure_step:
            raise ConnectionError("The camera is disconnected.")
        self.paddle = int(np.clip(self.paddle + 2 * (action - 1), 2, 36))
        self.drops = (self.drops + np.array([1, 2, 1, 2, 1, 2])) % 26
        return self.render_frame(), float(self.paddle > 30), False, False, {}

    def render_frame(self):
        frame = np.zeros((32, 40), np.uint8)
        for drop_index, row in enumerate(self.drops):
            frame[row : row + 2, 4 + 6 * drop_index : 6 + 6 * drop_index] = 120
        frame[29:31, self.paddle - 2 : self.paddle + 3] = 255
        return frame


class Workshop(gymnasium.Env):
    """Nested spaces: an image encodes the target tool (5 to 7), and a scalar gives the target force.

    One other tool is masked. The reward is 1 for the target tool, minus the absolute force error.
    """

    observation_space = Dict(
        picture=Box(0, 255, (12, 12), np.uint8),
        panel=Tuple([Box(-1, 1, (1,)), MultiBinary(2)]),
        action_mask=Box(0, 1, (3,), np.int8),
    )
    action_space = Dict(tool=MultiDiscrete([3], start=[5]), force=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        return self.sample_observation(), {}

    def step(self, action):
        assert action in self.action_space
        tool = action["tool"][0] - 5
        assert tool != self.masked_tool
        reward = (tool == self.target_tool) - abs(action["force"][0] - self.target_force)
        self.step_index += 1
        return self.sample_observation(), reward, False, self.step_index == 5, {}

    def sample_observation(self):
        self.target_tool, self.masked_tool = self.np_random.choice(3, 2, replace=False)
        self.target_force = self.np_random.uniform(-1, 1)
        image = np.zeros((12, 12), np.uint8)
        image[4 * self.target_tool : 4 * self.target_tool + 4] = 200
        panel = (np.float32([self.target_force]), np.int8([0, 1]))
        return {"picture": image, "panel": panel, "action_mask": np.int8(np.arange(3) != self.masked_tool)}


class Cue(gymnasium.Env):
    """A memory task. The observations are a cue (0 or 1), then 2 for `delay` steps, then 3.

    The action after observation 3 has reward 1 if it equals the cue, and otherwise -1.
    """

    observation_space = Discrete(4)
    action_space = Discrete(2)

    def __init__(self, delay):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.step_index = 0
        return self.cue, {}

    def step(self, action):
        terminated = self.step_index > self.delay
        self.step_index += 1
        reward = terminated * (1.0 if action == self.cue else -1.0)
        return 2 + (self.step_index > self.delay), reward, terminated, False, {}


gymnasium.register("Corridor-v0", Corridor)
gymnasium.register("FatalCorridor-v0", FatalCorridor)
