"""Formatting of numbers in messages."""


def format_count(count: int, noun: str) -> str:
    """Returns `count` with `noun` in the singular or plural, such as "1 episode" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
