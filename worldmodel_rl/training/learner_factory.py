"""Creates the registered learner for a `PolicyBundle`."""

from collections.abc import Callable

from worldmodel_rl.learners.learner import Learner
from worldmodel_rl.learners.registry import make_learner
from worldmodel_rl.learners.replay_source import ReplaySource
from worldmodel_rl.nets.replicas import SINGLE_REPLICA, Replicas
from worldmodel_rl.rollout.buffer import Rollout
from worldmodel_rl.runs.bundles import PolicyBundle


def make_bundle_learner(
    policy_bundle: PolicyBundle,
    read_rollout: Callable[[], Rollout],
    replay_source: ReplaySource | None,
    *,
    real: bool,
    replicas: Replicas = SINGLE_REPLICA,
) -> Learner:
    """Returns the `base_algo` learner of `policy_bundle`, for the real env if `real`, else the simulator."""
    run_spec = policy_bundle.run_spec
    return make_learner(
        run_spec.hparams,
        policy_bundle.policy,
        read_rollout,
        replay_source,
        real=real,
        clone_policy=lambda: policy_bundle.clone_architecture().policy,
        frame_channels=(run_spec.preprocessor.space.shape or (0,))[-1],
        replicas=replicas,
    )
