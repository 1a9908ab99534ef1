import contextlib
import io
import logging

import pytest

import worldmodel_rl
from toy_envs import Counter
from worldmodel_rl.core.log_handler import install_default_handler
from worldmodel_rl.stats.console import Console


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def package_logger(monkeypatch):
    """Yields the package logger and restores its configuration afterward."""
    logger = logging.getLogger("worldmodel_rl")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    yield logger
    logger.setLevel(level)
    logging.disable(logging.NOTSET)


def capture_progress(stream):
    with contextlib.redirect_stdout(stream):
        console = Console()
        console.print_line("100% ready")
        console.start_progress(0, 200)
        console.update_progress(50)
        metrics = {"epoch": 1, "real_steps": 50, "wall_seconds": 3, "real/return": 12.5}
        console.print_epoch_summary(metrics, 4)
        console.stop_progress()
    return stream.getvalue()


def test_terminal_shows_progress_bar_with_remaining_time():
    last_update = capture_progress(FakeTerminal()).split("\r")[-1]
    assert "epoch 1/4  25%" in last_update
    assert "50/200 real steps, 00:00 left, return 12.5" in last_update


def test_redirected_output_has_one_line_per_epoch():
    assert capture_progress(io.StringIO()) == "100% ready\n00:03 epoch 1/4: 50 real steps, return 12.5\n"


@pytest.mark.parametrize(
    "silence_logger",
    [
        pytest.param(lambda logger: logger.setLevel(logging.WARNING), id="set_level"),
        pytest.param(lambda logger: logging.disable(logging.INFO), id="disable"),
        pytest.param(lambda logger: logger.handlers.clear(), id="remove_handlers"),
    ],
)
def test_logging_api_silences_lines_and_progress_bar(package_logger, silence_logger):
    silence_logger(package_logger)
    assert capture_progress(FakeTerminal()) == ""


def test_custom_handler_receives_epoch_lines_instead_of_terminal(package_logger):
    log_stream = io.StringIO()
    package_logger.handlers[:] = [logging.StreamHandler(log_stream)]
    assert capture_progress(FakeTerminal()) == ""
    assert "epoch 1/4: 50 real steps" in log_stream.getvalue()


def test_default_handler_keeps_level_set_before_import(package_logger):
    package_logger.handlers.clear()
    package_logger.setLevel(logging.WARNING)
    install_default_handler()
    assert capture_progress(FakeTerminal()) == ""


def test_silenced_training_prints_nothing(package_logger, tmp_path):
    package_logger.setLevel(logging.WARNING)
    with contextlib.redirect_stdout(FakeTerminal()) as terminal:
        worldmodel_rl.train(
            lambda: Counter((4,)), tmp_path, "rlmf_tiny", num_real_env_frames=64, epochs=1, eval_batch_size=0
        )
    assert terminal.getvalue() == ""
