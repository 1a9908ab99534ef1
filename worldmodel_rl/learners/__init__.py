"""Policy learners (PPO, A2C, DQN, ES), the planner, and world model training and evaluation."""
