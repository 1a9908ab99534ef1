"""Stores real steps in the replay buffer."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.nests import Nest
from worldmodel_rl.core.random import Seed
from worldmodel_rl.envs.batched.batch_env import BatchEnv, StepResult, Wrapper
from worldmodel_rl.envs.batched.host_callbacks import HostCallbackRunner
from worldmodel_rl.envs.batched.preprocessing import FramePreprocessor, Preprocessor
from worldmodel_rl.replay.buffer import ReplayBuffer


class HostStepRecorder:
    """Appends each env's step as soon as it completes, while the rest of its batch is still stepping.

    Args:
        replay: The destination buffer.
        append_rows: Receives the rows instead of `replay.append`.
        preprocessor: Converts the env's observations to the observations that are stored.
        max_episode_steps: The limit of the enclosing `TimeLimit`, or 0 if there is none.
        first_env_index: The value of the column `env` for the first env of the batch.
    """

    def __init__(
        self,
        replay: ReplayBuffer,
        append_rows: Callable[[np.ndarray], None] | None,
        preprocessor: Preprocessor,
        max_episode_steps: int,
        first_env_index: int,
    ) -> None:
        self._dtype = replay.dtype
        self._append_rows = append_rows or replay.append
        self._preprocessor = preprocessor
        self._max_episode_steps = max_episode_steps
        self._first_env_index = first_env_index
        self._episode_lengths: dict[int, int] = {}
        names = self._dtype.names or ()
        self._leaf_names = [name for name in names if name.partition("/")[0] in ("action", "observation")]

    def start_episode(self, index: int) -> None:
        """Restarts the time limit of the env at `index`."""
        self._episode_lengths[index] = 0

    def record_step(
        self,
        index: int,
        action_leaves: Sequence[np.ndarray],
        observation_leaves: Sequence[np.ndarray],
        columns: Mapping[str, np.ndarray],
    ) -> None:
        """Appends entry `index` of each batch in `action_leaves`, `observation_leaves` and `columns`."""
        leaves = [leaf[index : index + 1] for leaf in (*action_leaves, *observation_leaves)]
        if isinstance(self._preprocessor, FramePreprocessor):
            leaves[-1] = np.asarray(self._preprocessor(leaves[-1]))
        row = np.zeros(1, self._dtype)
        row["env"] = self._first_env_index + index
        for name, leaf in zip(self._leaf_names, leaves, strict=True):
            row[name] = leaf
        for name, column in columns.items():
            row[name] = column[index]
        self._episode_lengths[index] += 1
        if 0 < self._max_episode_steps <= self._episode_lengths[index]:
            row["truncated"] = True
        self._append_rows(row)


class RecordToReplay(Wrapper):
    """Appends every reset and step to the replay buffer, before the env takes its next step.

    Args:
        env: The env to record.
        replay: The destination buffer.
        append_rows: Receives the rows instead of `replay.append`.
        preprocess: Converts `env`'s observations to the observations that are stored.
        first_env_index: The value of the column `env` for the first env of the batch.
        record_steps: Whether to append steps too. It is false if a `HostStepRecorder` appends them.
    """

    callback_runner: HostCallbackRunner

    def __init__(
        self,
        env: BatchEnv,
        replay: ReplayBuffer,
        append_rows: Callable[[np.ndarray], None] | None = None,
        preprocess: Callable[[Nest], Nest] = lambda observation: observation,
        first_env_index: int = 0,
        *,
        record_steps: bool = True,
    ) -> None:
        super().__init__(env)
        self._record_steps = record_steps
        self.callback_runner = env.callback_runner or HostCallbackRunner()
        self.use_xla = False
        self._replay = replay
        self._append_rows = append_rows or replay.append
        self._preprocess = preprocess
        env_indices = first_env_index + np.arange(self.batch_size)
        self._template_rows = replay.make_rows(self.batch_size, {"env": env_indices})

    def reset(self, state: Nest, mask: tf.Tensor, seed: Seed) -> Nest:
        state = self.env.reset(state, mask, seed)
        return self._record_rows(state, mask, {"first": mask})

    def step(self, state: Nest, action: Nest, seed: Seed) -> tuple[Nest, StepResult]:
        state, result = self.env.step(state, action, seed)
        if not self._record_steps:
            return state, result
        columns = {"action": action, **result._asdict(), **result.extras}
        del columns["extras"]
        is_valid = columns.pop("is_valid", tf.ones([self.batch_size], tf.bool))
        return self._record_rows(state, is_valid, columns), result

    def _record_rows(self, state: Nest, mask: tf.Tensor, columns: dict[str, Nest]) -> Nest:
        """Enqueues the rows selected by `mask`, and returns `state` with a control dependency on that op."""
        observation = self._preprocess(self.env.observe(state))
        columns = self._replay.flatten_columns({**columns, "observation": observation})

        def write_rows(mask: np.ndarray, *values: np.ndarray) -> None:
            rows = self._template_rows.copy()
            for name, column in zip(columns, values, strict=True):
                rows[name] = column
            self._append_rows(rows if mask.all() else rows[mask])

        write_op = self.callback_runner.call_async(write_rows, [mask, *columns.values()])
        with tf.control_dependencies([write_op]):
            return tf.nest.map_structure(tf.identity, state)
