"""Actors: the actor-critic, its action distribution, and exploration wrappers."""
