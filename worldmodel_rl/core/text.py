"""Encodes text observations as fixed-size vectors by feature hashing (Weinberger et al. 2009)."""

import hashlib
import itertools
import re
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

_BUCKET_COUNT = 64
_MAX_COUNT = 2**24  # Up to this value, float32 counts are exact.
_TOKEN_PATTERN = re.compile(r"\w+|[^\w\s]")


def is_text_space(space: Space[Any]) -> bool:
    """Returns whether the values of `space` are strings, as for `Text` and MiniGrid's `MissionSpace`."""
    return space.dtype is not None and space.dtype.kind == "U"


def make_encoded_space() -> Box:
    """Returns the space of the results of `encode_text`."""
    return Box(0, _MAX_COUNT, (_BUCKET_COUNT,), np.float32)


def encode_text(text: str) -> np.ndarray:
    """Counts the words and the pairs of adjacent words of `text` in hash buckets.

    The pairs preserve word order. The result needs no vocabulary, and is the same in every process. Stored
    runs depend on it, so it must not change.
    """
    tokens = _TOKEN_PATTERN.findall(text)
    counts = np.zeros(_BUCKET_COUNT, np.float32)
    for term in (*tokens, *map(" ".join, itertools.pairwise(["", *tokens, ""]))):
        digest = hashlib.blake2b(term.encode(errors="surrogatepass"), digest_size=8).digest()
        counts[int.from_bytes(digest) % _BUCKET_COUNT] += 1
    return counts
