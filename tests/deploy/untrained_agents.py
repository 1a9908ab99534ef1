"""Stored policies that cost no training."""

import numpy as np

import worldmodel_rl
from worldmodel_rl.runs.builders import make_encoder, make_policy
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.runs.resolve import resolve_new_run
from worldmodel_rl.runs.run_spec import NETWORK_COMPONENTS


def make_untrained_agent(directory, env_factory, hparams_set, **settings):
    """Saves and loads a policy with random weights, large enough that its outputs depend on its inputs."""
    run_spec, _ = resolve_new_run(hparams_set, settings, env_factory)
    encoder = make_encoder(run_spec)
    policy = make_policy(run_spec, encoder)
    rng = np.random.default_rng(0)
    for variable in policy.trainable_variables:
        variable.assign_add(rng.normal(0, 0.1, variable.shape).astype(np.float32))
    PolicyBundle(run_spec, encoder, policy).save(directory, 1)
    return worldmodel_rl.load_agent(directory, **select_components(settings))


def select_components(settings):
    return {name: value for name, value in settings.items() if name in NETWORK_COMPONENTS}
