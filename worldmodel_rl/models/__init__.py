"""World models, and the encoders that map observation histories to their states."""
