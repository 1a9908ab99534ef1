"""The registry that maps each value of `base_algo` to a learner class.

To add a learner, subclass `Learner`, add it to `LEARNERS`, and declare its group of settings in `config`.
"""

from collections.abc import Callable

from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.core.errors import make_unknown_name_error
from worldmodel_rl.learners.auxiliary import AuxiliaryLosses
from worldmodel_rl.learners.dqn import DQN
from worldmodel_rl.learners.evolution import EvolutionStrategies
from worldmodel_rl.learners.learner import Learner, LearnerContext
from worldmodel_rl.learners.policy_gradients import A2C, PPO
from worldmodel_rl.learners.replay_source import ReplaySource
from worldmodel_rl.nets.replicas import SINGLE_REPLICA, Replicas
from worldmodel_rl.policies.actor_critic import ActorCritic
from worldmodel_rl.rollout.buffer import Rollout

LEARNERS: dict[str, type[Learner]] = {
    "ppo": PPO,
    "a2c": A2C,
    "dqn": DQN,
    "es": EvolutionStrategies,
}


def get_learner_class(base_algo: str) -> type[Learner]:
    """Returns the learner class registered as `base_algo`, or raises `UserError` if there is none."""
    if base_algo not in LEARNERS:
        raise make_unknown_name_error("base_algo", base_algo, LEARNERS)
    return LEARNERS[base_algo]


def needs_replay(hparams: HParams) -> bool:
    """Returns whether the learner or an auxiliary loss of `hparams` needs a `ReplaySource`."""
    return get_learner_class(hparams.base_algo).uses_replay or bool(hparams.aux.weights)


def make_learner(
    hparams: HParams,
    policy: ActorCritic,
    read_rollout: Callable[[], Rollout],
    replay_source: ReplaySource | None,
    *,
    real: bool,
    clone_policy: Callable[[], ActorCritic],
    frame_channels: int,
    replicas: Replicas = SINGLE_REPLICA,
) -> Learner:
    """Constructs the learner that `hparams.base_algo` names.

    Args:
        hparams: The run's settings.
        policy: The policy to train.
        read_rollout: Returns the last rollout.
        replay_source: Past steps, required if `needs_replay`. The caller refreshes it after each rollout.
        real: Whether to use the learner's settings for the real env instead of those for the simulator.
        clone_policy: Returns a new policy with the architecture of `policy`.
        frame_channels: The number of channels of one frame, for the pixel control loss.
        replicas: The devices and processes that share each gradient step.
    """
    learner_class = get_learner_class(hparams.base_algo)
    settings = hparams.get_learner_settings(real=real)
    auxiliary = AuxiliaryLosses(policy, replay_source, hparams.aux, settings.gae_gamma, frame_channels)
    return learner_class.from_context(
        LearnerContext(policy, settings, read_rollout, replay_source, auxiliary, clone_policy, replicas)
    )
