"""Inference with a trained run: the agent, the simulator, its Gym adapters, and export."""
