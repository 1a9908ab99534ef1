"""Progress reporting through `logging`: a progress bar in a terminal, and one line per epoch elsewhere."""

import logging
import math
import sys

from worldmodel_rl.core.log_handler import ProgressBar, is_printed_to_stdout
from worldmodel_rl.stats.metrics import Metrics

_logger = logging.getLogger(__name__)

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} real steps, {remaining} left{postfix}"
_SECONDS_PER_UNIT = {"days": 86400, "hours": 3600, "minutes": 60}
_LONG_RUN_SECONDS = 2 * 3600
_METRIC_FORMATS = {
    "real/return": "return {:.5g}",
    "real/reward_per_step": "reward/step {:.3g}",
    "imagined/reward_per_step": "simulated {:.3g}",
    "model/error_10": "10-step error {:.0%}",
    "test/return": "test {:.5g}",
    "eval/return": "evaluation {:.5g}",
}


class Console:
    """Reports progress at level INFO.

    The progress bar is shown only if INFO messages reach standard output through the package's default
    handler, so any logging configuration that silences or redirects the messages also hides the bar.
    """

    def __init__(self) -> None:
        self._bar: ProgressBar | None = None
        self._latest_return = ""

    def print_line(self, line: str) -> None:
        """Logs `line`, which appears above the progress bar if there is one."""
        _logger.info("%s", line)

    def start_progress(self, completed_steps: int, total_steps: int, description: str = "training") -> None:
        """Shows a bar at `completed_steps` of `total_steps` real steps, if standard output is a terminal."""
        if is_printed_to_stdout(_logger, logging.INFO) and sys.stdout.isatty():
            self._bar = ProgressBar(
                total=total_steps,
                initial=completed_steps,
                desc=description,
                file=sys.stdout,
                smoothing=0,
                miniters=1,
                dynamic_ncols=True,
                bar_format=_BAR_FORMAT,
            )

    def update_progress(self, completed_steps: int) -> None:
        """Advances the progress bar to `completed_steps`."""
        if self._bar is not None:
            self._bar.update(completed_steps - self._bar.n)

    def stop_progress(self) -> None:
        """Closes the progress bar, leaving its last state visible."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def print_time_estimate(self, seconds: float) -> None:
        """Logs the estimated remaining training time, given in `seconds`."""
        message = f"At the measured speed, training will take about {_format_duration(seconds)}."
        if seconds > _LONG_RUN_SECONDS:
            message += " The default set, rlmb_pixels, takes minutes."
        self.print_line(message)

    def print_epoch_summary(self, metrics: Metrics, num_epochs: int | None = None) -> None:
        """Reports the `metrics` of a completed epoch out of any `num_epochs`, in the bar or as a line."""
        formatted = {
            name: template.format(metrics[name])
            for name, template in _METRIC_FORMATS.items()
            if math.isfinite(metrics.get(name, math.nan))
        }
        title = f"epoch {metrics['epoch']}" + (f"/{num_epochs}" if num_epochs else "")
        if self._bar is not None:
            self._latest_return = formatted.get("real/return", self._latest_return)
            self._bar.set_description_str(title, refresh=False)
            self._bar.set_postfix_str(self._latest_return)
            return
        steps = f"{metrics.get('real_steps', 0):,} real steps"
        if "logged_steps" in metrics:
            steps = f"{metrics['logged_steps']:,} logged and {steps}"
        elapsed = ProgressBar.format_interval(metrics["wall_seconds"])
        self.print_line(", ".join([f"{elapsed} {title}: {steps}", *formatted.values()]))


def _format_duration(seconds: float) -> str:
    """Formats `seconds` in the largest unit that gives a value of at least 2."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} seconds"
