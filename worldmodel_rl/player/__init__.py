"""The interactive player."""
