import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from worldmodel_rl import UserError
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core import spaces
from worldmodel_rl.runs.builders import make_encoder
from worldmodel_rl.runs.run_spec import RunSpec

TABLE = Box(-1e6, 1e6, (30, 8))
DEPTH = Box(0, 65535, (64, 64, 1), np.uint16)
CAMERA = Box(0, 255, (16, 16, 3), np.uint8)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (TABLE, False),
        (Box(-1, 1, (30, 8)), False),
        (DEPTH, False),
        (Box(0, 100, (64, 64)), False),
        (Box(0, 1, (64, 64)), True),
        (Box(0, 255, (64, 64, 3)), True),
        (Box(0, 9, (10, 10, 3), np.int64), True),
        (Box(0, 255, (4, 64, 64, 3), np.uint8), True),
    ],
)
def test_only_8_bit_content_counts_as_image(space, expected):
    assert spaces.is_image(space) == expected


@pytest.mark.parametrize("model_free", [False, True])
@pytest.mark.parametrize(
    ("space", "expected_width"),
    [(TABLE, 240), (DEPTH, 32), (Dict(camera=CAMERA, table=TABLE), 32 + 240)],
)
def test_table_keeps_every_value_and_large_image_is_projected(space, expected_width, model_free):
    encoder = make_encoder(RunSpec(HParams(model_free=model_free), space, Discrete(2)))
    assert encoder.feature_spec.shape == [expected_width]


def test_frame_model_rejects_range_that_8_bits_cannot_resolve():
    with pytest.raises(UserError, match="would lose the images' content"):
        RunSpec(HParams(generative_model="object_slots"), DEPTH, Discrete(2))


def test_format_1_run_keeps_its_frames():
    content = RunSpec(HParams(model_free=True), DEPTH, Discrete(2)).to_json()
    del content["image_encodings"]
    assert RunSpec.from_json(content).uses_frames
