"""The policy that acts, which another thread replaces in the middle of an episode."""

import collections
import contextlib
import threading
from collections.abc import Iterator

from worldmodel_rl.training.online.policy_snapshot import (
    PolicyInput,
    PolicyOutput,
    PolicySession,
    PolicySnapshot,
)

_BURN_IN_STEPS = 257  # The maximum `model_history_length`, and the latest observation.
_UNLOCKED_BURN_IN_PASSES = 4


class LivePolicy:
    """Runs the most recently loaded policy.

    A new policy's state may have another shape and meaning, so it is computed from the episode's last steps.
    """

    def __init__(self) -> None:
        self._session = PolicySession()
        # New weights are loaded into the other session, which keeps its graph if that has not changed.
        self._spare_session = PolicySession()
        self._recent_steps: collections.deque[tuple[int, PolicyInput]] = collections.deque(
            maxlen=_BURN_IN_STEPS
        )
        self._step_count = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def run_step(self, step: PolicyInput) -> Iterator[tuple[PolicySession, PolicyOutput]]:
        """Yields the session that processed `step`, which stays current in the block, and its output.

        The arrays of `step` must not be modified later.
        """
        with self._lock:
            output = self._session.run_step(step)
            if step.is_first:
                self._recent_steps.clear()
            self._step_count += 1
            self._recent_steps.append((self._step_count, step))
            yield self._session, output

    def load_policy(self, snapshot: PolicySnapshot) -> None:
        """Prepares `snapshot` while `run_step` continues with the current policy, and then replaces that."""
        session = self._spare_session
        session.load_snapshot(snapshot)
        last_index = -1
        # Each pass processes the steps that arrived during the previous one, so few remain for the last.
        for _ in range(_UNLOCKED_BURN_IN_PASSES):
            with self._lock:
                steps = list(self._recent_steps)
            last_index = _burn_in(session, steps, last_index)
        with self._lock:
            _burn_in(session, list(self._recent_steps), last_index)
            self._spare_session = self._session
            self._session = session

    def close(self) -> None:
        """Releases the graphs."""
        self._session.close()
        self._spare_session.close()


def _burn_in(session: PolicySession, steps: list[tuple[int, PolicyInput]], last_index: int) -> int:
    """Runs the `steps` whose index is above `last_index`, and returns the last index that has been run."""
    for index, step in steps:
        if index > last_index:
            session.run_step(step._replace(is_first=step.is_first or index > last_index + 1))
            last_index = index
    return last_index
