"""Evaluate a run's policy, a planner, a random agent or the world model. The run is not modified.

worldmodel-rl evaluate --output_dir=runs/cartpole --eval_batch_size=30
"""

import dataclasses

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.evaluation_request import AGENTS, MODES, EvaluationRequest
from worldmodel_rl.config.hparam_sets import load_set
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.tf_import import import_tensorflow

_SETTINGS_BY_FLAG = {"eval_batch_size": "eval_batch_size", "eval_step_limit": "eval_rl_env_max_episode_steps"}


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    common.define_run_flags(flag_values, "model_dir")
    for name, default, help_text in (
        ("agent", AGENTS[0], f"Agent to evaluate: {', '.join(AGENTS)}, or your own as module:function."),
        ("mode", MODES[0], "agent_real or agent_simulated evaluates the agent; model evaluates the model."),
        ("policy", "last", "Policy checkpoint to use: last or best."),
        ("eval_batch_size", None, "Number of episodes."),
        ("eval_step_limit", None, "Maximum episode length; -1 is unlimited."),
        ("eval_metrics_dir", None, "Output directory for metrics, as JSON and TensorBoard events."),
        ("debug_video_path", None, "Output directory for videos."),
        ("planner_hparams_set", None, "planner_small, planner_base or a TOML file."),
    ):
        flags.DEFINE_string(name, default, help_text, flag_values=flag_values)
    flags.DEFINE_integer("num_debug_videos", 1, "Videos per evaluation.", flag_values=flag_values)
    flags.DEFINE_boolean("all_epochs", False, "Evaluate the policy of every epoch.", flag_values=flag_values)
    common.define_overrides_flag(flag_values, "planner_hparams")


def run_command(flag_values: flags.FlagValues) -> None:
    """Runs the command with the parsed `flag_values`."""
    request = EvaluationRequest(
        **{field.name: flag_values[field.name].value for field in dataclasses.fields(EvaluationRequest)}
    )
    planner_settings = {}
    if flag_values.planner_hparams_set:
        planner_settings = dataclasses.asdict(load_set(flag_values.planner_hparams_set).planner)
    planner_settings |= parse_overrides(flag_values.planner_hparams)
    overrides = {
        **{f"planner_{name}": value for name, value in planner_settings.items()},
        **parse_overrides(flag_values.loop_hparams),
        **{
            setting: flag_values[flag].value
            for flag, setting in _SETTINGS_BY_FLAG.items()
            if flag_values[flag].value is not None
        },
    }
    import_tensorflow()
    from worldmodel_rl.api.evaluation import run_evaluation

    run_evaluation(None, request, flag_values.loop_hparams_set, overrides)
