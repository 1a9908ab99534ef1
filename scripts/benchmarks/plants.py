"""Simulated plants with hidden state, dead time, sensor noise or exogenous inputs, and logs of them."""

import collections
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

type Controller = Callable[[np.ndarray], np.ndarray]


class Plant(gymnasium.Env[np.ndarray, np.ndarray]):
    """A plant whose episodes are truncated after `episode_length` steps.

    Attributes:
        exogenous: The observation columns that actions do not affect.
        hold_steps: The mean number of steps for which a plant test holds a random action.
    """

    exogenous: tuple[int, ...] = ()
    hold_steps = 10
    action_space: Box

    def __init__(self, episode_length: int = 192) -> None:
        self.episode_length = episode_length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.step_index = 0
        self._initialize(self.np_random)
        return self._measure(self.np_random), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.clip(np.ravel(action), self.action_space.low, self.action_space.high)
        reward = float(self._advance(action, self.np_random))
        self.step_index += 1
        return self._measure(self.np_random), reward, False, self.step_index == self.episode_length, {}

    def _initialize(self, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def _advance(self, action: np.ndarray, rng: np.random.Generator) -> float:
        """Updates the true state, and returns the reward."""
        raise NotImplementedError

    def _measure(self, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError


def _make_unbounded_space(column_count: int) -> Box:
    return Box(-np.inf, np.inf, (column_count,), np.float64)


class HeatedRoom(Plant):
    """A room with an unmeasured wall, a valve that acts three steps late, weather and a tariff.

    A step is 15 minutes. The observation is the room temperature, the outdoor temperature, the solar gain,
    the price, and the sine and cosine of the time of day.
    """

    observation_space = _make_unbounded_space(6)
    action_space = Box(0, 1, (1,), np.float64)
    exogenous = (1, 2, 3, 4, 5)

    def _initialize(self, rng: np.random.Generator) -> None:
        days = np.arange(self.episode_length + 1) / 96
        day_count = int(days[-1]) + 2
        phase = 2 * np.pi * days
        fronts = np.interp(days, np.arange(day_count), rng.normal(4, 3, day_count))
        clearness, price_level = rng.uniform([0.1, 0.85], [1, 1.15], (day_count, 2))[days.astype(int)].T
        tariff = np.array([0.11, 0.11, 0.3, 0.22, 0.18, 0.38, 0.4, 0.13])[(8 * days).astype(int) % 8]
        solar = clearness * np.maximum(-2 * np.cos(phase) - 1, 0)
        self.inputs = np.stack(
            [fronts - 4 * np.cos(phase - 0.7), solar, tariff * price_level, np.sin(phase), np.cos(phase)], 1
        )
        self.room, self.wall = rng.normal([20, 18], 0.6)
        self.valve_delay = collections.deque([0.3] * 3)

    def _advance(self, action: np.ndarray, rng: np.random.Generator) -> float:
        outdoor, solar, price, _, cosine = self.inputs[self.step_index]
        self.valve_delay.append(action[0])
        to_wall = self.room - self.wall
        self.room += 1.4 * self.valve_delay.popleft() + 0.3 * solar - 0.12 * to_wall
        self.room -= 0.015 * (self.room - outdoor)
        self.wall += 0.013 * to_wall - 0.0016 * (self.wall - outdoor)
        min_temperature = 20 if cosine < 0.4 else 17.5
        discomfort = max(min_temperature - self.room, self.room - 24, 0)
        return float(-3 * price * action[0] - 0.5 * discomfort)

    def _measure(self, rng: np.random.Generator) -> np.ndarray:
        return np.append(self.room + rng.normal(0, 0.1), self.inputs[self.step_index])


class Neutralization(Plant):
    """A mixing tank whose pH is a steep function of the excess of base, read by a lagging probe."""

    observation_space = _make_unbounded_space(1)
    action_space = Box(0, 1, (1,), np.float64)

    def _initialize(self, rng: np.random.Generator) -> None:
        self.excess = 0.0
        self.probe = 7.0

    def _advance(self, action: np.ndarray, rng: np.random.Generator) -> float:
        self.excess += 0.12 * (action[0] - 0.5 - self.excess)
        self.probe += 0.4 * (7 + np.arcsinh(30 * self.excess) - self.probe)
        return -abs(self.probe - 7)

    def _measure(self, rng: np.random.Generator) -> np.ndarray:
        return np.array([self.probe + rng.normal(0, 0.03)])


class HeatExchanger(Plant):
    """Steam heats a stream through an unmeasured tube wall, with dead time. The flow rate is exogenous."""

    observation_space = _make_unbounded_space(2)
    action_space = Box(0, 1, (1,), np.float64)
    exogenous = (1,)

    def _initialize(self, rng: np.random.Generator) -> None:
        self.flow = 1.0
        self.wall = 70.0
        self.fluid = 45.0
        self.pipe = collections.deque([self.fluid] * 6, maxlen=6)

    def _advance(self, action: np.ndarray, rng: np.random.Generator) -> float:
        transfer = self.flow**0.8 * (self.wall - self.fluid)
        self.wall += 4 * action[0] ** 1.5 - 0.06 * transfer
        self.fluid += 0.15 * transfer - 0.2 * self.flow * (self.fluid - 20)
        self.pipe.append(self.fluid)
        if rng.random() < 1 / 40:
            self.flow = rng.uniform(0.5, 1.5)
        return -abs(self.pipe[0] - 45)

    def _measure(self, rng: np.random.Generator) -> np.ndarray:
        return np.array([self.pipe[0] + rng.normal(0, 0.15), self.flow])


class FlexibleDrive(Plant):
    """A motor with dry friction turns a load through a soft shaft. Only the load's speed is measured."""

    observation_space = _make_unbounded_space(1)
    action_space = Box(-1, 1, (1,), np.float64)
    hold_steps = 6

    def _initialize(self, rng: np.random.Generator) -> None:
        self.motor_speed = self.load_speed = self.twist = 0.0

    def _advance(self, action: np.ndarray, rng: np.random.Generator) -> float:
        for _ in range(10):
            friction = 0.3 * np.tanh(10 * self.motor_speed) + 0.3 * self.motor_speed
            self.motor_speed += 0.05 * (action[0] - friction - self.twist)
            self.load_speed += 0.05 * (self.twist - 0.15 * self.load_speed * abs(self.load_speed))
            self.twist += 0.05 * (self.motor_speed - self.load_speed)
        return -abs(self.load_speed - 1)

    def _measure(self, rng: np.random.Generator) -> np.ndarray:
        return np.array([self.load_speed + rng.normal(0, 0.02)])


def make_step_test(plant: Plant, seed: int) -> Controller:
    """Returns a controller that holds uniformly random actions for `plant.hold_steps` steps on average."""
    rng = np.random.default_rng(seed)
    action = rng.uniform(plant.action_space.low, plant.action_space.high)

    def act(observation: np.ndarray) -> np.ndarray:
        nonlocal action
        if rng.random() < 1 / plant.hold_steps:
            action = rng.uniform(plant.action_space.low, plant.action_space.high)
        return action

    return act


def record_episode(env: gymnasium.Env[Any, Any], controller: Controller, seed: int) -> dict[str, np.ndarray]:
    """Returns one episode as arrays for `train(data=...)`, with one more observation than actions."""
    observations = [env.reset(seed=seed)[0]]
    actions = []
    rewards = []
    is_done = False
    while not is_done:
        actions.append(controller(observations[-1]))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
        is_done = terminated or truncated
    return {"observation": np.array(observations), "action": np.array(actions), "reward": np.array(rewards)}
