"""The vector model for systems with hidden state, dead time, sensor noise or exogenous inputs."""
