import numpy as np
import tensorflow as tf

from worldmodel_rl.runs.checkpoints import CheckpointManager


def save_checkpoints(manager, count):
    """Saves `count` checkpoints. The first element of `module/values` is the checkpoint's index."""
    module = tf.Module()
    for index in range(count):
        module.values = tf.Variable(np.arange(1000) + index)
        manager.save({"module": module})


def read_checkpoint_index(path):
    with np.load(path) as archive:
        return archive["module/values"][0]


def test_find_latest_returns_last_saved_checkpoint(tmp_path):
    manager = CheckpointManager(tmp_path, 600)
    assert manager.find_latest() is None
    save_checkpoints(manager, 3)
    assert read_checkpoint_index(manager.find_latest()) == 2


def test_corrupt_checkpoint_falls_back_to_previous(tmp_path, capsys):
    manager = CheckpointManager(tmp_path, 600)
    save_checkpoints(manager, 3)
    content = bytearray((tmp_path / "checkpoint.npz").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "checkpoint.npz").write_bytes(content)
    assert read_checkpoint_index(manager.find_latest()) == 1
    assert "checkpoint.npz is corrupt" in capsys.readouterr().out
    assert (tmp_path / "checkpoint.damaged").read_bytes() == content


def test_checkpoint_is_due_only_after_interval(tmp_path):
    assert CheckpointManager(tmp_path, 0).is_due
    assert not CheckpointManager(tmp_path, 600).is_due
