"""The settings of a run, each with its description, unit, range and group. Sets in `hparams/` supply values.

Users see flat names, in which a nested dataclass is a prefix: `hparams.ppo.gae_gamma` is `ppo_gae_gamma`.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from worldmodel_rl.config.learner_settings import (
    A2CSettings,
    AuxiliarySettings,
    DQNSettings,
    ESSettings,
    LearnerSettings,
    PlannerSettings,
    PPOSettings,
)
from worldmodel_rl.config.network_settings import ModelSettings, PolicySettings
from worldmodel_rl.config.setting import Group, define_group, define_setting, iterate_settings
from worldmodel_rl.config.specs import Spec
from worldmodel_rl.core.errors import make_unknown_name_error

MAX_REAL_STEPS = 100_000_000
ACTION_NOISE_TYPES = ("gaussian", "ornstein_uhlenbeck")

_DEFAULT_LEARNER_PREFIX = "ppo"

_define_run = functools.partial(define_setting, group=Group.RUN)
_define_runtime = functools.partial(define_setting, group=Group.RUNTIME, mutable_on_resume=True)
_define_env = functools.partial(define_setting, group=Group.ENV)
_define_preprocessing = functools.partial(define_setting, group=Group.PREPROCESSING)
_define_exploration = functools.partial(define_setting, group=Group.EXPLORATION)
_define_simulation = functools.partial(define_setting, group=Group.SIMULATION)
_define_evaluation = functools.partial(define_setting, group=Group.EVALUATION, overridable_on_eval=True)
_define_model_evaluation = functools.partial(
    define_setting, group=Group.MODEL_EVALUATION, overridable_on_eval=True
)
_define_component = functools.partial(define_setting, None, group=Group.COMPONENTS, overridable_on_eval=True)


@dataclasses.dataclass(frozen=True)
class HParams:
    """The settings of a run.

    `generative_model` and `base_algo` accept any string here. `runs` validates them against the registries.
    """

    game: str = _define_env(
        "",
        "Name of an Atari game, run under the Atari 100k protocol.",
        overridable_on_eval=True,
        defines_architecture=True,
    )
    rl_env_name: str = _define_env(
        "",
        "A Gymnasium or PettingZoo id, module:id to import a module first, or module:function.",
        overridable_on_eval=True,
    )
    seed: int = _define_run(
        0, "Seed of all random number generators.", maximum=2**63 - 1, overridable_on_eval=True
    )
    num_real_env_frames: int = _define_run(
        5000, "Total budget of real steps for training.", "agent steps", maximum=MAX_REAL_STEPS
    )
    model_free: bool = _define_run(
        False, "Train the policy in the real env only, without a world model.", defines_architecture=True
    )
    generative_model: str = _define_run("vector_ensemble", "Type of world model.", defines_architecture=True)
    base_algo: str = _define_run("ppo", "Algorithm that trains the policy.")
    epochs: int | None = _define_run(
        None,
        "Iterations of the training loop; auto is epochs_scale times the square root of the budget.",
        "epochs",
        minimum=1,
        overridable_on_eval=True,
    )
    epochs_scale: float = _define_run(
        0.4,
        "Coefficient of the automatic epoch count.",
        "epochs per square root of steps",
        maximum=100,
        overridable_on_eval=True,
    )
    patience: int = _define_run(
        0, "Stop early after this many epochs without a higher real return; 0 disables it.", "epochs"
    )
    initial_epoch_train_steps_multiplier: int = _define_run(
        1, "Multiplier of model_train_steps in the first epoch.", "factor", 1, 1000
    )

    checkpoint_seconds: float = _define_runtime(
        600.0, "Interval between checkpoints within an epoch.", "seconds"
    )
    num_devices: int = _define_runtime(
        1, "Devices per machine for data-parallel updates.", "GPUs or logical CPUs", 1, 64
    )
    video_every_epochs: int = _define_runtime(
        0, "Interval between videos of the latest training episode; 0 disables them.", "epochs"
    )
    profile_epoch: int = _define_runtime(0, "Epoch to trace with tf.profiler; 0 disables profiling.")

    env_timeout: float | None = _define_env(
        None,
        "Timeout of an env step or reset; auto is 3,600 on the main thread or an actor's; 0 disables it.",
        "seconds",
        mutable_on_resume=True,
    )
    check_bounds: bool | None = _define_env(
        None,
        "Raise an error if an observation is outside its Box; auto does so only for frames far outside it.",
        mutable_on_resume=True,
    )
    screen_readings: bool = _define_env(
        True,
        "Keep spikes and missing-value codes such as -9999 in rewards and observations out of training.",
        mutable_on_resume=True,
    )
    real_batch_size: int = _define_env(
        0,
        "Number of real env copies; 0 selects 1, or up to 4 for an Atari game.",
        "envs",
        maximum=1024,
        overridable_on_eval=True,
    )
    real_env_processes: bool = _define_env(
        False, "Run each real env copy in a subprocess.", overridable_on_eval=True
    )
    num_actors: int = _define_env(
        0, "Actor threads that step the env copies concurrently with learning.", "threads", maximum=256
    )
    actor_queue_size: int = _define_env(
        2, "Capacity of the queue from the actor threads to the learner.", "rollouts", 1, 1024
    )
    action_repeat: int = _define_env(
        1, "Env steps for which each action is repeated.", "env steps", 1, 10_000, defines_architecture=True
    )
    skipped_steps: int = _define_env(
        0, "No-op env steps after each action.", "env steps", maximum=10_000, defines_architecture=True
    )
    action_masks: bool | None = _define_env(
        None,
        "true adds the env's action mask to observations, auto enforces it in any case, false ignores it.",
        defines_architecture=True,
    )
    test_every_episodes: int = _define_env(
        0,
        "Training episodes per env between test episodes; with 0, only the env marks test episodes.",
        "episodes",
    )
    rl_env_max_episode_steps: int = _define_env(
        -1, "Truncate training episodes at this length; -1 uses the env's own limit.", "steps", -1, 1e9
    )
    max_num_noops: int = _define_env(
        30, "Maximum no-op frames at the start of an Atari training episode.", "frames", maximum=1000
    )
    sticky_actions: bool = _define_env(
        False,
        "Atari: repeat the previous action with probability 0.25 on each frame.",
        overridable_on_eval=True,
    )
    clip_rewards: bool | None = _define_preprocessing(
        None, "Train on the sign of each reward; auto is true for an Atari game."
    )
    end_on_life_loss: bool = _define_simulation(
        True, "Terminate a simulated episode where the env's info['lives'] would decrease."
    )
    life_loss_cost: float = _define_simulation(
        0.0, "Penalty subtracted from the simulated reward when a life is lost.", "reward"
    )
    grayscale: bool = _define_preprocessing(False, "Convert frames to grayscale.", defines_architecture=True)
    resize_height_factor: int = _define_preprocessing(
        1, "Downsampling factor of the frame height.", "factor", 1, 64, defines_architecture=True
    )
    resize_width_factor: int = _define_preprocessing(
        1, "Downsampling factor of the frame width.", "factor", 1, 64, defines_architecture=True
    )
    max_frame_size: int = _define_preprocessing(
        256,
        "Frames are downsampled further until their longer side is at most this.",
        "pixels",
        8,
        256,
        defines_architecture=True,
    )
    frame_stack_size: int = _define_preprocessing(
        4,
        "Stacked frames in the input of a model-free policy or a pixel model.",
        "frames",
        1,
        32,
        defines_architecture=True,
    )

    real_sampling_temp: float = _define_exploration(
        1.0, "Sampling temperature of the policy while it collects real steps.", maximum=100
    )
    exploration: str = _define_exploration(
        "held",
        "Exploration strategy: temporally extended epsilon-greedy (held), epsilon-greedy or action noise.",
        choices=("held", "epsilon", *ACTION_NOISE_TYPES),
    )
    exploration_share: float = _define_exploration(
        0.1,
        "Initial fraction of random actions, or noise standard deviation relative to half the action range.",
        "fraction",
        maximum=1,
    )
    exploration_final_share: float = _define_exploration(
        0.0, "Value that exploration_share decays to.", "fraction", maximum=1
    )
    exploration_fade: float = _define_exploration(
        1.0, "Duration of the decay of exploration_share.", "fraction of the run", maximum=1
    )
    exploration_reversion: float = _define_exploration(
        0.15, "Mean reversion rate of Ornstein-Uhlenbeck noise.", "per step", maximum=1
    )
    explore_in_simulator: bool = _define_exploration(
        False, "Apply the exploration strategy in simulated rollouts too."
    )
    exploration_max_hold: int = _define_exploration(
        64, "Maximum duration of one repeated random action.", "steps", 1, 10_000
    )
    start_from_baseline: bool | None = _define_exploration(
        None,
        "Learn a correction to baseline_policy or to the logged actions; auto is true if there is a "
        "baseline_policy, or only a log.",
    )
    max_action_deviation: float | None = _define_exploration(
        None, "Limit on that correction; auto is unlimited.", "fraction of each action's range", maximum=1
    )
    constraints: Spec = _define_exploration(
        None, "Limits (low, high) by observation column, which are learned and enforced; None is no limit."
    )
    overlap_training: bool = _define_run(
        False, "Train the model and the policy concurrently; the policy uses the previous epoch's model."
    )
    learn_from_real_steps: bool = _define_run(
        False, "In a model-based run, also train the policy on real steps."
    )

    ppo_epochs_num: int = _define_simulation(
        30, "Simulated rollouts per epoch; scaled up when few object slots are in use.", "rollouts"
    )
    simulated_batch_size: int = _define_simulation(
        256, "Number of parallel simulated envs.", "envs", 1, 65536
    )
    simulated_rollout_length: int = _define_simulation(
        64, "Mean horizon of a simulated episode.", "steps", minimum=1
    )
    intrinsic_reward_scale: float = _define_simulation(
        0.3,
        "Simulated reward for approaching rarely visited objects, or per nat of a pixel model's uncertainty.",
    )
    caution: float | None = _define_simulation(
        None,
        "Coefficient of the simulated penalty on model uncertainty; auto is 1 without real steps, else 0.",
        "reward standard deviations",
    )
    simulation_random_starts: bool = _define_simulation(
        True, "Start simulated episodes from any real step instead of only from initial states."
    )
    simulation_flip_first_random_for_beginning: bool = _define_simulation(
        True, "Start the first simulated env from the initial state of a real episode."
    )

    eval_batch_size: int = _define_evaluation(
        10, "Real episodes in the final evaluation; 0 disables it.", "episodes"
    )
    eval_budget_share: float = _define_evaluation(
        0.5,
        "Unless eval_batch_size is given, limits the final evaluation's real steps; 0 is no limit.",
        "fraction of the training steps",
    )
    eval_sampling_temps: tuple[float, ...] = _define_evaluation(
        (0.0,),
        "Sampling temperatures to evaluate; the first gives the reported score, and 0 is greedy.",
        maximum=100,
    )
    eval_deployed_temp: float | None = _define_evaluation(
        None,
        "Default sampling temperature of a loaded or exported agent; auto is that of the reported score.",
        maximum=100,
    )
    eval_rl_env_max_episode_steps: int | None = _define_evaluation(
        None,
        "Maximum evaluation episode length; auto is the env's limit or else 1,000; -1 is unlimited.",
        "steps",
        -1,
        1e9,
    )
    eval_max_num_noops: int = _define_evaluation(
        30, "Maximum no-op frames at the start of an Atari evaluation episode.", "frames", maximum=1000
    )
    eval_every_epochs: int = _define_evaluation(
        0, "Interval between evaluations during training, outside the budget; 0 disables them.", "epochs"
    )
    eval_world_model: bool = _define_evaluation(
        True, "Evaluate the model on each epoch's new steps, and at the end calibrate and judge it."
    )

    wm_eval_batch_size: int = _define_model_evaluation(
        128, "Open-loop rollouts per batch of the model evaluation.", "rollouts", 1, 4096
    )
    wm_eval_num_batches: int = _define_model_evaluation(
        1, "Number of batches in the model evaluation.", "batches", 1, 1000
    )
    wm_eval_rollout_ratios: tuple[float, ...] = _define_model_evaluation(
        (0.25,),
        "Horizons at which reward accuracy is also reported.",
        "fractions of simulated_rollout_length",
        maximum=10,
    )

    network: Spec = _define_component("Custom network that maps the policy's features to its hidden vector.")
    actor_critic: Spec = _define_component("Custom policy.")
    world_model: Spec = _define_component(
        "Custom world model, which operates on the states of generative_model."
    )
    policies: Spec = _define_component(
        "PettingZoo envs: separate, shared, or a dict from agent to policy name.", overridable_on_eval=False
    )
    env_kwargs: Spec = _define_component("Keyword arguments of the real env's id, class or function.")
    wrappers: Spec = _define_component("Gymnasium wrappers around the real env, innermost first.")
    writers: Spec = _define_component("Metric writers, each of which receives every epoch's metrics.")
    callbacks: Spec = _define_component("Functions by name, whose results are stored with each real step.")
    exogenous: Spec = define_setting(
        None,
        "Observation columns that actions do not affect, by header, index or path.",
        group=Group.MODEL,
        defines_architecture=True,
    )
    reward_function: Spec = _define_component(
        "Known reward: a NumPy function of batches (observation, action, next_observation)."
    )
    baseline_policy: Spec = _define_component(
        "The current controller, which takes the real steps until the learned policy is better."
    )
    reset_options: Spec = _define_component("The options argument of the real env's reset.")
    test_reset_options: Spec = _define_component("Overrides of reset_options for scheduled test episodes.")

    model: ModelSettings = define_group(ModelSettings, Group.MODEL)
    planner: PlannerSettings = define_group(PlannerSettings, Group.PLANNER)
    policy: PolicySettings = define_group(PolicySettings, Group.POLICY)
    ppo: PPOSettings = define_group(PPOSettings, Group.PPO)
    real_ppo: PPOSettings = define_group(PPOSettings, Group.REAL_PPO)
    a2c: A2CSettings = define_group(A2CSettings, Group.A2C)
    dqn: DQNSettings = define_group(DQNSettings, Group.DQN)
    es: ESSettings = define_group(ESSettings, Group.ES)
    aux: AuxiliarySettings = define_group(AuxiliarySettings, Group.AUXILIARY)

    def get_learner_prefix(self, *, real: bool) -> str:
        """Returns the prefix of the learner's settings for the real env if `real`, or else the simulator.

        The prefix is `base_algo`, preceded by `real_` where the learner has separate settings for the real
        env. A registered learner that declares no settings of its own uses those of PPO.
        """
        prefix = self.base_algo if self._has_learner_settings(self.base_algo) else _DEFAULT_LEARNER_PREFIX
        return f"real_{prefix}" if real and self._has_learner_settings(f"real_{prefix}") else prefix

    def get_learner_settings(self, *, real: bool) -> LearnerSettings:
        """Returns the learner's settings for the real env if `real`, or else for the simulator."""
        settings: LearnerSettings = getattr(self, self.get_learner_prefix(real=real))
        return settings

    def values(self) -> dict[str, Any]:
        """Returns the value of each setting by flat name, like tensor2tensor's `HParams.values`."""
        return {name: setting.get_value(self) for name, setting in SETTINGS.items()}

    def replace(self, values: Mapping[str, Any]) -> HParams:
        """Returns a copy with some settings replaced.

        Args:
            values: New values by flat name. A non-empty `game` or `rl_env_name` clears the previous env.

        Raises:
            UserError: If a name is unknown or a value is invalid.
        """
        selects_env = values.get("game") or values.get("rl_env_name")
        hparams = dataclasses.replace(self, game="", rl_env_name="") if selects_env else self
        for name, value in values.items():
            if name not in SETTINGS:
                raise make_unknown_name_error("setting", name, SETTINGS)
            hparams = SETTINGS[name].replace_value(hparams, value)
        return hparams

    def _has_learner_settings(self, prefix: str) -> bool:
        return isinstance(getattr(self, prefix, None), LearnerSettings)


SETTINGS = {setting.name: setting for setting in iterate_settings(HParams)}
RESUME_MUTABLE_SETTINGS = frozenset(name for name in SETTINGS if SETTINGS[name].mutable_on_resume)
EVAL_OVERRIDABLE_SETTINGS = frozenset(name for name in SETTINGS if SETTINGS[name].overridable_on_eval)
MODEL_ARCHITECTURE_SETTINGS = frozenset(name for name in SETTINGS if SETTINGS[name].defines_architecture)


def get_setting_names(*groups: Group) -> frozenset[str]:
    """Returns the flat names of the settings in `groups`."""
    return frozenset(name for name, setting in SETTINGS.items() if setting.group in groups)
