"""Play interactively in the world model, in the real env, or in both side by side.

worldmodel-rl play --output_dir=runs/pong

W, A, S, D and space select actions, and a digit selects an action by index. X resets the model to the real
state, R starts a new episode, P toggles policy control, Z toggles waiting for a key at each step, and Escape
exits.
"""

from pathlib import Path

from absl import flags

from worldmodel_rl.cli import common
from worldmodel_rl.config.evaluation_request import validate_directory_path
from worldmodel_rl.config.overrides import parse_overrides
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.tf_import import import_tensorflow


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines this command's flags in `flag_values`."""
    common.define_run_flags(flag_values, "wm_dir")
    flags.DEFINE_string(
        "video_dir", None, "Output directory for a video of the session.", flag_values=flag_values
    )
    flags.DEFINE_float(
        "zoom", 4, "Scale factor, limited by the screen size.", 0.1, 100, flag_values=flag_values
    )
    flags.DEFINE_float("fps", 20, "Steps per second.", 0.1, 1000, flag_values=flag_values)
    flags.DEFINE_string(
        "epoch",
        "last",
        "Without a real env: the epoch whose real steps are the start states.",
        flag_values=flag_values,
    )
    for name, default, help_text in (
        ("sim_and_real", True, "Show the real env, the model and their difference."),
        ("simulated_env", True, "With --nosim_and_real: show the model instead of the real env."),
        ("dry_run", False, "Take a few random actions without a display, and exit."),
    ):
        flags.DEFINE_boolean(name, default, help_text, flag_values=flag_values)


def run_command(flag_values: flags.FlagValues) -> None:
    """Runs the command with the parsed `flag_values`."""
    if flag_values.epoch != "last" and not flag_values.epoch.isdecimal():
        raise UserError(f"The flag --epoch must be a number or last, got {flag_values.epoch!r}.")
    validate_directory_path("video_dir", flag_values.video_dir)
    overrides = parse_overrides(flag_values.loop_hparams)
    import_tensorflow()
    from worldmodel_rl.player import window
    from worldmodel_rl.player.open_session import open_play_session

    if not flag_values.dry_run:
        window.require_display()
    with open_play_session(
        output_dir=flag_values.output_dir,
        model_dir=flag_values.wm_dir,
        policy_dir=flag_values.policy_dir,
        hparams_set=flag_values.loop_hparams_set,
        overrides=overrides,
        use_real_env=flag_values.sim_and_real or not flag_values.simulated_env,
        use_simulator=flag_values.sim_and_real or flag_values.simulated_env,
        epoch=None if flag_values.epoch == "last" else int(flag_values.epoch),
    ) as session:
        if flag_values.dry_run:
            frames = window.run_random_steps(session)
        else:
            frames = window.run_window(session, flag_values.zoom, flag_values.fps)
        video_directory = Path(flag_values.video_dir).expanduser() if flag_values.video_dir else None
        if video_path := window.consume_frames(frames, video_directory, flag_values.fps):
            print(f"Wrote {video_path}.")
        print(session.format_status())
