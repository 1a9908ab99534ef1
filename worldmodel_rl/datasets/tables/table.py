"""The form in which every reader returns a table."""

import dataclasses
import unicodedata
from collections.abc import Callable, Collection

import numpy as np
import polars as pl

from worldmodel_rl.core.formatting import format_count

SAMPLE_ROW_COUNT = 1000


@dataclasses.dataclass(frozen=True)
class Table:
    """The cells of some columns of a table.

    Attributes:
        name: The file name or the type of the source, for error messages.
        header: The header of every column of the source.
        row_numbers: [rows] The number of each row, as a spreadsheet shows it or as a DataFrame counts it.
        columns: The cells by column index. Text is stripped, and an empty cell is null.
    """

    name: str
    header: list[str]
    row_numbers: np.ndarray
    columns: dict[int, pl.Series]

    def __len__(self) -> int:
        """Returns the number of rows."""
        return len(self.row_numbers)

    def format_rows(self, indices: np.ndarray, noun: str = "row") -> str:
        """Returns the count and first numbers of the rows at `indices`, as in "5 rows (7, 9, 12, ...)"."""
        examples = [*map(str, np.sort(self.row_numbers[indices])[:3]), *["..."] * (len(indices) > 3)]
        return f"{format_count(len(indices), noun)} ({', '.join(examples)})"

    def format_cell(self, column: int, index: int | np.integer) -> str:
        """Describes the cell in the column `column` at the row index `index`."""
        return f"row {self.row_numbers[index]}, column {self.header[column]!r} of {self.name}"

    def format_value(self, column: int, index: int | np.integer) -> str:
        """Like `format_cell`, preceded by the cell's content."""
        return f"{str(self.columns[column][int(index)])[:60]!r} in {self.format_cell(column, index)}"


@dataclasses.dataclass(frozen=True)
class TableSource:
    """A table whose header is known, and whose columns are read on demand.

    Attributes:
        sample: All columns of the first `SAMPLE_ROW_COUNT` rows.
        read_columns: Returns all rows of the columns with the given indices.
        delimiter: The character between the cells of a text file, or a comma for any other source.
    """

    sample: Table
    read_columns: Callable[[Collection[int]], Table]
    delimiter: str = ","


def normalize_text(text: str) -> str:
    """Returns `text` without the differences in case, spacing and Unicode form that headers may have."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fill_header(header: list[str]) -> list[str]:
    """Names each column that has no header after its index."""
    return [name or f"column_{index}" for index, name in enumerate(header)]
