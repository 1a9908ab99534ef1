"""Infers an env's time limit from its episodes, if it declares none."""

from collections.abc import Sequence

from worldmodel_rl.replay.buffer import Episode

_MIN_DEFAULT_LIMIT = 1000
_MIN_EQUAL_LENGTH_COUNT = 2
_MIN_MODE_COUNT = 3


def compute_default_limit(longest_episode: int) -> int:
    """Returns the length at which episodes are cut if the env has no known time limit."""
    return max(_MIN_DEFAULT_LIMIT, 2 * longest_episode)


def infer_episode_limit(
    episodes: Sequence[Episode], unfinished_length: int = 0, logged_limit: int | None = None
) -> int | None:
    """Returns the length at which to truncate simulated episodes, or None if the env never truncates.

    An env can also truncate for other reasons, such as leaving a region. A length counts as its time limit
    only if no episode is longer and truncations accumulate at it. Otherwise the result is the default limit.

    Args:
        episodes: The finished episodes.
        unfinished_length: The length of the longest episode that is in progress.
        logged_limit: The limit that logged data states. It can exceed the stored episodes by one step, whose
            result a log may lack.
    """
    longest_episode = max((episode.length for episode in episodes), default=0)
    max_length = max(longest_episode, unfinished_length)
    truncated_lengths = [episode.length for episode in episodes if episode.truncated]
    if logged_limit and logged_limit > max_length + bool(truncated_lengths):
        return logged_limit
    if not truncated_lengths:
        return None
    limit_count = truncated_lengths.count(max_length)
    nearby_count = sum(max_length / 2 <= length < max_length for length in truncated_lengths)
    is_only_length = limit_count == len(truncated_lengths) >= _MIN_EQUAL_LENGTH_COUNT
    if is_only_length or limit_count >= max(_MIN_MODE_COUNT, nearby_count + 1):
        return max(max_length, logged_limit or 0)
    return compute_default_limit(longest_episode)
