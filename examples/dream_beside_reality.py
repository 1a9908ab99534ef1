"""Writes an animation of a real episode (left) and the model's open-loop prediction of it (right).

    python examples/dream_beside_reality.py runs/pong prediction.gif

The simulator receives the real actions, and is reset to the real observations every 30 steps.
"""

import sys

import numpy as np
from PIL import Image

import worldmodel_rl

SKIPPED_STEPS = 150
RECORDED_STEPS = 180
OPEN_LOOP_STEPS = 30
HISTORY_LENGTH = 20


def main(run_directory: str, output_path: str) -> None:
    """Runs the agent in the real env, and saves the real and simulated frames to `output_path`."""
    agent = worldmodel_rl.load_agent(run_directory)
    simulator = worldmodel_rl.SimulatedGymEnv(run_directory)
    env = agent.make_env()
    observations = [env.reset(seed=0)[0]]
    reward = 0.0
    images = []
    actions: list[np.ndarray] = []
    for step in range(-SKIPPED_STEPS, RECORDED_STEPS):
        if step >= 0 and step % OPEN_LOOP_STEPS == 0:
            history = {
                "observations": observations[-HISTORY_LENGTH - 1 :],
                "actions": actions[-HISTORY_LENGTH:],
            }
            simulator.reset(seed=step, options=history)
        actions.append(agent.act(observations[-1], reward, deterministic=False))
        observation, env_reward, terminated, truncated, _ = env.step(actions[-1])
        reward = float(env_reward)
        observations.append(observation)
        if terminated or truncated:
            break
        if step >= 0:
            images.append(Image.fromarray(np.hstack([observation, simulator.step(actions[-1])[0]])))
    if not images:
        sys.exit(f"The episode ended within {SKIPPED_STEPS} steps, before the animation began.")
    images[0].save(output_path, save_all=True, append_images=images[1:], duration=70, loop=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
