import contextlib
import json

import pytest
from gymnasium.spaces import Discrete

from worldmodel_rl import UserError
from worldmodel_rl.datasets.recorder import Recorder
from worldmodel_rl.datasets.sources import load_dataset

SPACE = Discrete(9)


@pytest.fixture
def recorder(tmp_path):
    with contextlib.closing(Recorder(tmp_path, SPACE, SPACE, None, {})) as recorder:
        recorder.record_reset(1, {})
        recorder.record_step(2, 3, 4.0, False, False, {})
        yield recorder


def test_unclosed_recording_contains_all_steps(recorder):
    digest_before_close = load_dataset(recorder.path).digest
    recorder.close()
    assert load_dataset(recorder.path).digest == digest_before_close


def test_concurrent_recorder_is_rejected(recorder):
    with pytest.raises(UserError, match="Another process is recording"):
        Recorder(recorder.path, SPACE, SPACE, None, {})


def test_corrupt_shard_error_names_file(recorder):
    recorder.close()
    (recorder.path / "part-000000.npz").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"part-000000\.npz is missing or corrupt"):
        _ = load_dataset(recorder.path).digest


def test_newer_dataset_format_is_rejected(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        load_dataset(tmp_path)
