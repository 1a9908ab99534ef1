"""Settings of the policy learners, the auxiliary losses and the planner."""

import dataclasses
import functools
from typing import Any

from worldmodel_rl.config.setting import define_setting

_define_planner_setting = functools.partial(define_setting, overridable_on_eval=True)


def _define_rollout_length(default: int) -> Any:
    return define_setting(default, "Length of one rollout.", "steps per env", 1, 100_000)


def _define_learning_rate(default: float) -> Any:
    return define_setting(default, "Learning rate at the start of the run.", maximum=1)


@dataclasses.dataclass(frozen=True)
class LearnerSettings:
    """Settings common to all learners."""

    epoch_length: int = _define_rollout_length(32)
    effective_num_agents: int = define_setting(
        0, "Total number of segments that a rollout is split into; 0 is one per env.", "segments"
    )
    learning_rate_constant: float = _define_learning_rate(1e-3)
    learning_rate_final_ratio: float = define_setting(
        0.1, "Final learning rate relative to the initial one.", "ratio", maximum=1
    )
    gae_gamma: float = define_setting(0.99, "Discount factor.", "per step", maximum=1)
    clip_grad_norm: float = define_setting(0.5, "Maximum global gradient norm; 0 disables clipping.")


@dataclasses.dataclass(frozen=True)
class GradientSettings(LearnerSettings):
    """Settings common to the policy gradient learners."""

    gae_lambda: float = define_setting(
        0.95, "Lambda of generalized advantage estimation.", "per step", maximum=1
    )
    entropy_loss_coef: float = define_setting(0.01, "Coefficient of the entropy bonus.", "per nat")
    entropy_floor: float = define_setting(
        0.0,
        "The entropy bonus grows while discrete actions have less entropy than this; decays to a third.",
        "fraction of the maximum entropy",
        maximum=1,
    )
    value_loss_coef: float = define_setting(1.0, "Coefficient of the value loss.")


@dataclasses.dataclass(frozen=True)
class PPOSettings(GradientSettings):
    """Settings of PPO, with the prefix `ppo_` in the simulator and `real_ppo_` in the real env."""

    clipping_coef: float = define_setting(0.2, "Clip range of the probability ratio.", "ratio", maximum=1)
    optimization_epochs: int = define_setting(2, "Optimization passes over each rollout.", "passes", 1, 1000)
    optimization_batch_size: int = define_setting(4, "Minibatch size.", "time steps of all envs", minimum=1)


@dataclasses.dataclass(frozen=True)
class A2CSettings(GradientSettings):
    """Settings of A2C, with the prefix `a2c_`."""

    learning_rate_constant: float = _define_learning_rate(2e-3)
    critic_burn_in: int = define_setting(10, "Initial updates that train only the value function.", "updates")


@dataclasses.dataclass(frozen=True)
class DQNSettings(LearnerSettings):
    """Settings of DQN, with the prefix `dqn_`."""

    batch_size: int = define_setting(64, "Minibatch size.", "steps", 1, 65536)
    num_steps: int = define_setting(3, "Length of the n-step return.", "steps", 1, 100)
    warm_up: int = define_setting(
        500, "Minimum replay buffer size before the first update.", "steps", maximum=1e8
    )
    update_interval: int = define_setting(1, "Interval between updates.", "steps per env", minimum=1)
    target_period: int = define_setting(64, "Interval between target network updates.", "updates", minimum=1)
    epsilon: float = define_setting(
        0.03, "Final epsilon of epsilon-greedy exploration.", "probability", maximum=1
    )
    epsilon_fade: float = define_setting(
        0.2, "Duration of the decay of epsilon from 1.", "fraction of the run", maximum=1
    )
    sampler: str = define_setting(
        "uniform", "Replay sampling strategy.", choices=("uniform", "prioritised", "rewarding")
    )
    priority_exponent: float = define_setting(
        0.6, "Alpha of prioritized replay: 0 is uniform, and 1 is proportional to the TD error.", maximum=1
    )
    importance_exponent: float = define_setting(
        0.5, "Beta of prioritized replay: 1 fully corrects the sampling bias.", maximum=1
    )


@dataclasses.dataclass(frozen=True)
class ESSettings(LearnerSettings):
    """Settings of evolution strategies, with the prefix `es_`."""

    epoch_length: int = _define_rollout_length(128)
    learning_rate_constant: float = _define_learning_rate(0.03)
    num_pairs: int = define_setting(
        5, "Antithetic perturbation pairs per generation; each takes two rollouts.", "pairs", 1, 4096
    )
    noise: float = define_setting(0.05, "Standard deviation of the weight perturbations.", maximum=100)


@dataclasses.dataclass(frozen=True)
class AuxiliarySettings:
    """Auxiliary losses on the policy's hidden vector, with the prefix `aux_`. Weight 0 disables a loss."""

    pixel_control: float = define_setting(0.0, "Weight of the pixel control loss.")
    pixel_control_gamma: float = define_setting(
        0.9, "Discount factor of pixel control.", "per step", maximum=1
    )
    value_replay: float = define_setting(0.0, "Weight of the value loss on replayed steps.")
    reward_prediction: float = define_setting(
        0.0, "Weight of the loss for predicting the next reward from the last three states."
    )
    temporal_coherence: float = define_setting(0.0, "Weight of the prior that states change gradually.")
    proportionality: float = define_setting(
        0.0, "Weight of the prior that equal actions cause state changes of equal magnitude."
    )
    causality: float = define_setting(
        0.0, "Weight of the prior that states differ if equal actions give different rewards."
    )
    repeatability: float = define_setting(
        0.0, "Weight of the prior that equal actions in similar states cause similar changes."
    )
    batch_size: int = define_setting(4, "Replayed sequences per update.", "sequences", 1, 1024)
    sequence_length: int = define_setting(8, "Length of each replayed sequence.", "steps", 1, 256)

    @property
    def weights(self) -> dict[str, float]:
        """The weights of the enabled losses, by name."""
        non_weight_fields = ("pixel_control_gamma", "batch_size", "sequence_length")
        values = dataclasses.asdict(self)
        return {name: value for name, value in values.items() if value and name not in non_weight_fields}


@dataclasses.dataclass(frozen=True)
class PlannerSettings:
    """Settings of action selection by simulated rollouts, with the prefix `planner_`."""

    num_rollouts: int = _define_planner_setting(64, "Simulated rollouts per real step.", "rollouts", 2, 65536)
    planning_horizon: int = _define_planner_setting(16, "Length of each planning rollout.", "steps", 1, 1000)
    rollout_agent_type: str = _define_planner_setting(
        "policy", "Source of a rollout's actions after the first.", choices=("policy", "random")
    )
    uniform_first_action: bool = _define_planner_setting(
        True, "Evaluate every discrete first action instead of sampling them from the policy."
    )
    prior_weight: float = _define_planner_setting(
        1.0,
        "Additional return that an action needs to offset a lower log-probability under the policy.",
        "standard errors per nat",
    )
