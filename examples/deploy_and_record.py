"""Runs an agent in a custom loop, collecting statistics and recording a dataset for further training.

python examples/deploy_and_record.py runs/cartpole CartPole-v1 logs/deployed
"""

import sys

import gymnasium

import worldmodel_rl


def main(run_directory: str, env_id: str, log_directory: str) -> dict[str, float]:
    """Runs three episodes, and returns their statistics."""
    with (
        gymnasium.make(env_id) as env,
        worldmodel_rl.load_agent(run_directory, record=log_directory, statistics=True) as agent,
    ):
        for seed in range(3):
            observation, info = env.reset(seed=seed)
            action = agent.act(observation, info=info)
            terminated = truncated = False
            print("Most probable first actions:", agent.candidates(2))
            while not (terminated or truncated):
                observation, reward, terminated, truncated, info = env.step(action)
                action = agent.act(
                    observation, float(reward), terminated=terminated, truncated=truncated, info=info
                )
    return agent.statistics()


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
