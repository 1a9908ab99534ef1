"""Storage of environment steps: the step log on disk, the replay buffer in memory, and samplers."""
