"""The object-centric world model for frames."""
