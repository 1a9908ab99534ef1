import json
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from worldmodel_rl.config.network_settings import ModelSettings
from worldmodel_rl.models.vector_encoder import VectorEncoder
from worldmodel_rl.models.vector_model import VectorModel
from worldmodel_rl.runs.migrations.settings import LEGACY_SETTING_VALUES

MEASUREMENT_SCRIPT = """
import json, resource, sys
import gymnasium, numpy as np, psutil, tensorflow, worldmodel_rl
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.memory_check import estimate_largest_allocation

SPACES = {"box": gymnasium.spaces.Box(-1, 1, (5000,)), "discrete": gymnasium.spaces.Discrete(10_000)}

class WideEnv(gymnasium.Env):
    observation_space = SPACES[sys.argv[1]]
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}

initial_bytes = psutil.Process().memory_info().rss
settings = {"epochs": 1, "model_train_steps": 5, "ppo_epochs_num": 1, "eval_batch_size": 0}
run = worldmodel_rl.train(WideEnv, sys.argv[2], num_real_env_frames=200, **settings)
peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
bundle = PolicyBundle.load(run.directory)
estimate = estimate_largest_allocation(bundle.run_spec, bundle.encoder).byte_count
print(json.dumps([initial_bytes, peak_bytes, estimate]))
"""


def make_model(space, **settings):
    return VectorModel(np.random.default_rng(0), VectorEncoder(space, Discrete(2)), ModelSettings(**settings))


def count_weights(space):
    return sum(variable.shape.num_elements() for variable in make_model(space).trainable_variables)


@pytest.mark.parametrize(
    "make_space", [Discrete, lambda width: Box(-1, 1, (width,))], ids=["discrete", "box"]
)
def test_weight_count_is_linear_in_the_width(make_space):
    assert count_weights(make_space(1200)) <= 4 * count_weights(make_space(300))


def test_stored_wide_run_keeps_its_dense_skip_connection():
    max_width = LEGACY_SETTING_VALUES["model_max_dense_skip_width"]
    model = make_model(Discrete(300), max_dense_skip_width=max_width)
    assert model.diagonal_skip is None
    assert model.mixture_head.kernel.shape == [4, 64 + 302, 4 * 301]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The unit of ru_maxrss depends on the platform.")
@pytest.mark.parametrize("space_name", ["box", "discrete"])
def test_estimate_is_a_close_lower_bound_on_the_measured_peak(space_name, tmp_path):
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, space_name, str(tmp_path)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    initial_bytes, peak_bytes, estimate = json.loads(output.splitlines()[-1])
    assert peak_bytes < 4e9
    assert estimate < peak_bytes - initial_bytes < 4 * estimate
