"""The real steps of an online run whose action the constraints replaced. The step log has no such column."""

from pathlib import Path

from worldmodel_rl.core.files import translate_file_errors

_FILENAME = "interventions.txt"


def append_intervention(data_directory: Path, step_number: int) -> None:
    """Records an intervention in the real step `step_number`, counted from 1."""
    path = data_directory / _FILENAME
    with translate_file_errors(path, "write"), path.open("ab") as file:
        file.write(b"%d\n" % step_number)


def count_interventions(data_directory: Path, first_step_number: int, last_step_number: int) -> int:
    """Returns the number of interventions in the real steps of this inclusive range."""
    path = data_directory / _FILENAME
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    step_numbers = {int(line) for line in lines if line.isdigit()}
    return sum(first_step_number <= number <= last_step_number for number in step_numbers)
