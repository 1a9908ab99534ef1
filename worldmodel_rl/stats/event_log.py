"""The log of raw events, as TSV files that are safe to open in a spreadsheet."""

import csv
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from worldmodel_rl.core.events import Event
from worldmodel_rl.core.files import translate_file_errors
from worldmodel_rl.stats.step_statistics import EventIndex

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_formula(cell: Any) -> Any:
    """Prepends an apostrophe to a string `cell` that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell


class EventLog:
    """Appends each event type to `NAME.tsv` in `directory`, which is created on the first write."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._paths: dict[tuple[str, ...], Path] = {}

    def write(self, phase: str, index: EventIndex, event: Event) -> None:
        """Appends a row for `event`, which occurred at `index` in `phase`, such as "real" or "eval"."""
        values = event.values()
        name = type(event).__name__
        header = ("phase", *EventIndex._fields, *values)
        with self._lock, translate_file_errors(self._directory, "write"):
            if (name, *header) not in self._paths:
                self._paths[name, *header] = self._find_or_create_file(name, header)
            _append_row(self._paths[name, *header], [phase, *index, *values.values()])

    def _find_or_create_file(self, name: str, header: Sequence[str]) -> Path:
        """Returns the file of the event `name` with `header`. Changed fields result in a numbered file."""
        self._directory.mkdir(parents=True, exist_ok=True)
        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            path = self._directory / f"{name}{suffix}.tsv"
            if not (path.exists() and path.stat().st_size):
                _append_row(path, header)
            with path.open(encoding="utf-8", newline="") as file:
                if next(csv.reader(file, "excel-tab")) == list(header):
                    break
        return path


def _append_row(path: Path, row: Sequence[Any]) -> None:
    # Strings are quoted, so that a reader that also splits at commas or semicolons keeps each in one cell.
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file, "excel-tab", quoting=csv.QUOTE_NONNUMERIC).writerow(map(escape_formula, row))
