"""Train a policy in the real env only, without a world model.

worldmodel-rl train-model-free --output_dir=runs/ppo --hparams=rl_env_name=CartPole-v1
"""

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.hparam_sets import load_set
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.errors import UserError


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    common.define_training_flags(flag_values, "hparams", default_set="rlmf_base")


def run_command(flag_values: flags.FlagValues) -> None:
    """Runs the command with the parsed `flag_values`."""
    if not load_set(flag_values.hparams_set, parse_overrides(flag_values.hparams)).model_free:
        raise UserError(
            f"The set {flag_values.hparams_set!r} is model-based. Use the train command or the set rlmf_base."
        )
    common.launch_training(flag_values, "hparams")
