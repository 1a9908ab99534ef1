"""The per-epoch outputs of a run: the metrics file, `best.json`, videos, profiles and writers."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from worldmodel_rl.config import specs
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.evaluation import videos
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.runs.best_policy import write_best_epoch
from worldmodel_rl.runs.directory import RunDirectory
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.stats.metrics import Metrics
from worldmodel_rl.stats.metrics_file import MetricsFile
from worldmodel_rl.stats.writers import TensorBoard, Writer

WRITERS_MODULE = "worldmodel_rl.stats.writers"


class EpochLogger:
    """Continues a run's logs after `completed_epochs`. Closing `stack` closes the writers.

    `Trainer.run_epoch` determines the order in which the methods are called.
    """

    def __init__(
        self, directory: RunDirectory, hparams: HParams, completed_epochs: int, stack: contextlib.ExitStack
    ) -> None:
        self._directory = directory
        self._hparams = hparams
        self._metrics_file = MetricsFile(directory.path, completed_epochs)
        self.update_best_epoch()
        self._writers: list[Writer] = [
            TensorBoard(directory.tensorboard_directory, "training", self._metrics_file.epochs)
        ]
        self._writers += [
            specs.build_component(
                "writers", spec, Writer, default_module=WRITERS_MODULE, directory=directory.path
            )
            for spec in specs.to_list(hparams.writers)
        ]
        for writer in self._writers:
            stack.callback(getattr(writer, "close", lambda: None))

    @contextlib.contextmanager
    def profile_epoch(self, epoch: int) -> Iterator[None]:
        """Runs the block under the TensorFlow profiler if `epoch` equals the setting `profile_epoch`."""
        with contextlib.ExitStack() as stack:
            if epoch == self._hparams.profile_epoch:
                log_directory = str(self._directory.tensorboard_directory)
                stack.enter_context(tf.profiler.experimental.Profile(log_directory))
            yield

    def append_metrics(self, metrics: Metrics) -> None:
        """Appends one epoch to `metrics.jsonl`."""
        self._metrics_file.write(metrics)

    def update_best_epoch(self) -> None:
        """Records which of the epochs in `metrics.jsonl` has the best policy."""
        if epochs := self._metrics_file.epochs:
            write_best_epoch(self._directory.path, epochs, model_free=self._hparams.model_free)

    def save_video_if_due(self, epoch: int, run_spec: RunSpec, replay: ReplayBuffer) -> None:
        """Saves a video of the last episode in `replay` if `epoch` is a multiple of `video_every_epochs`."""
        interval = self._hparams.video_every_epochs
        if interval and epoch % interval == 0:
            frames = videos.render_last_episode(run_spec, replay)
            videos.save_video(frames, self._directory.path / "videos", f"epoch{epoch}")

    def call_writers(self, metrics: Metrics) -> None:
        """Passes a copy of `metrics` to TensorBoard and to each of the user's writers."""
        for writer in self._writers:
            writer.write(dict(metrics))
