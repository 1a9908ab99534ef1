import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.deploy.agent import Agent
from worldmodel_rl.runs.builders import make_encoder, make_policy
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.run_spec import RunSpec

SETTINGS = {"model_free": True, "policy_conv_channels": 4, "policy_conv_sides": 3, "policy_conv_strides": 2}


@pytest.mark.parametrize(
    "space", [Box(0, 255, (21, 21), np.uint8, 0), Box(0, 1, (21, 21, 3), seed=0)], ids=str
)
def test_agent_reads_simulator_frame_as_it_reads_env_image(space):
    run_spec = RunSpec(HParams().replace(SETTINGS), space, Discrete(3))
    encoder = make_encoder(run_spec)
    agent = Agent(PolicyBundle(run_spec, encoder, make_policy(run_spec, encoder)))
    image = space.sample()
    agent.act(image, terminated=True)
    expected = agent.candidates()
    agent.act(run_spec.preprocessor(tf.constant(image[None])).numpy()[0])
    assert agent.candidates() == expected
