"""Multi-process training. The chief steps the real env and writes the run; workers only compute updates.

Before each epoch's training, the chief broadcasts the new steps and all weights. Workers therefore need
neither the env nor the run directory, and keep no state when the run is resumed.
"""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping
from compression import zstd
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.lib.recfunctions import repack_fields

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.distributed.cluster import Cluster
from worldmodel_rl.replay.buffer import ReplayBuffer
from worldmodel_rl.replay.screening import ReadingScreen
from worldmodel_rl.runs.builders import make_encoder, make_policy
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.run_spec import RunSpec
from worldmodel_rl.runs.weights import load_weights, serialize_weights
from worldmodel_rl.training.model_based_phase import EpochContext, ModelBasedPhase

_ROW_CHUNK_SIZE = 512


class ChiefCoordinator:
    """Sends the messages that `run_worker` receives. In a single process it sends nothing."""

    def __init__(self, cluster: Cluster) -> None:
        self.replicas = cluster.replicas
        self._cluster = cluster
        self._sent_row_count = 0
        self._workers_are_idle = self.replicas.process_count > 1

    def stop_workers(self, error_message: str = "") -> None:
        """Stops the workers if they are waiting for a message. They raise a non-empty `error_message`."""
        if self._workers_are_idle:
            self._broadcast_message({"error": error_message})
        self._workers_are_idle = False

    @contextlib.contextmanager
    def distribute_epoch(
        self,
        policy_bundle: PolicyBundle,
        phase: ModelBasedPhase,
        context: EpochContext,
        rng: np.random.Generator,
    ) -> Iterator[np.random.Generator]:
        """Starts `train_epoch` on the workers, and yields the generator that the chief's call must use."""
        if self.replicas.process_count == 1:
            yield rng
            return
        self._workers_are_idle = False
        seed = int(rng.integers(2**63))
        self._broadcast_message({"run_spec": policy_bundle.run_spec.to_json()})
        self._broadcast_new_rows(phase.experience.replay)
        weights = serialize_weights(_get_shared_modules(policy_bundle, phase))
        self._broadcast_message({"context": context, "seed": seed}, weights)
        yield make_host_generator(seed)
        self._workers_are_idle = True

    def _broadcast_new_rows(self, replay: ReplayBuffer) -> None:
        columns = [name for name in replay.dtype.names or () if not name.startswith("callbacks/")]
        for start_index in range(self._sent_row_count, len(replay), _ROW_CHUNK_SIZE):
            rows = replay.get_rows(np.arange(start_index, min(start_index + _ROW_CHUNK_SIZE, len(replay))))
            self._broadcast_message({"row_count": len(rows)}, repack_fields(rows[columns]).tobytes())
        self._sent_row_count = len(replay)

    def _broadcast_message(self, header: dict[str, Any], body: bytes = b"") -> None:
        self._cluster.broadcast(zstd.compress(json.dumps(header).encode() + b"\n" + body, 1))


def run_worker(cluster: Cluster, local_settings: Mapping[str, Any]) -> None:
    """Processes the chief's messages until it stops.

    `local_settings` are this process's settings, which supply the user's custom networks.
    """
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.ExitStack() as stack:
        weights_path = Path(temporary_directory) / "weights.npz"
        replay = None
        policy_bundle = None
        while True:
            header, _, body = zstd.decompress(cluster.broadcast()).partition(b"\n")
            match json.loads(header):
                case {"error": ""}:
                    return
                case {"error": error_message}:
                    raise UserError(error_message)
                case {"run_spec": run_spec_json}:
                    run_spec = RunSpec.from_json(run_spec_json).with_custom_components(local_settings)
                    functions = {
                        name: local_settings[name] for name in ("reward_function", "baseline_policy")
                    }
                    run_spec = dataclasses.replace(run_spec, hparams=run_spec.hparams.replace(functions))
                    if replay is None:
                        replay = ReplayBuffer(
                            Path(temporary_directory), run_spec.preprocessor.space, run_spec.action_space
                        )
                        stack.callback(replay.close)
                        screen = ReadingScreen(replay)
                case {"row_count": row_count} if replay is not None:
                    replay.append(np.frombuffer(body, replay.dtype, row_count))
                case {"context": context, "seed": seed} if replay is not None:
                    if run_spec.hparams.screen_readings:
                        screen.update_repairs()
                    weights_path.write_bytes(body)
                    encoder = make_encoder(run_spec, weights_path)
                    if policy_bundle is None or policy_bundle.encoder.feature_spec != encoder.feature_spec:
                        hparams = run_spec.hparams.replace({"eval_world_model": False})
                        policy = make_policy(run_spec, encoder)
                        policy_bundle = PolicyBundle(run_spec, encoder, policy).with_hparams(hparams)
                        phase = ModelBasedPhase(policy_bundle, replay, cluster.replicas)
                    load_weights(weights_path, _get_shared_modules(policy_bundle, phase))
                    phase.train_epoch(EpochContext(*context), make_host_generator(seed), lambda: None)


def _get_shared_modules(policy_bundle: PolicyBundle, phase: ModelBasedPhase) -> dict[str, tf.Module]:
    return {"encoder": policy_bundle.encoder, "policy": policy_bundle.policy, "model_based_phase": phase}
