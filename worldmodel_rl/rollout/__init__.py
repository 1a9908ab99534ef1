"""The collector, which runs an actor in a batch env, with its rollout buffer and episode counters."""
