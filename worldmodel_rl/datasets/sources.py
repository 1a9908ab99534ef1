"""Loads a dataset from any supported value of the `data` argument."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import CORRUPT_NPZ_ERRORS, PathLike
from worldmodel_rl.datasets import offline_formats
from worldmodel_rl.datasets.arrays import convert_arrays
from worldmodel_rl.datasets.dataset import Dataset, TableSchema
from worldmodel_rl.datasets.storage import open_dataset

_HDF5_SUFFIXES = (".h5", ".hdf5")
_FRAME_CLASSES = ("pandas.DataFrame", "polars.DataFrame", "polars.LazyFrame")


class _DataFrame(Protocol):
    @property
    def columns(self) -> Any: ...


class _MinariDataset(Protocol):
    def iterate_episodes(self) -> Any: ...


type DataSource = PathLike | Mapping[str, Any] | _DataFrame | _MinariDataset


def load_dataset(
    data: DataSource | None, columns: Mapping[str, Any] | None = None, schema: TableSchema | None = None
) -> Dataset | None:
    """Loads `data`, or returns None if it is None.

    Args:
        data: A table: a CSV, Parquet or Excel file, or a pandas or Polars DataFrame. Or arrays: a dict, an
            `.npz` file or an HDF5 file. Or a Minari dataset, or the directory of a dataset or a run.
        columns: For a table, the headers or indices of each role, and options such as `action_bounds`.
        schema: The schema of an earlier table, whose category codes apply, and whose roles are the defaults.
    """
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path and not path.exists():
        raise UserError(f"The data path {str(path)!r} does not exist.")
    is_table_file = path and path.is_file() and path.suffix.lower() not in (".npz", *_HDF5_SUFFIXES)
    if is_table_file or any(_is_instance(data, name) for name in _FRAME_CLASSES):
        # Polars starts threads and takes a while to import, so only a table imports it.
        from worldmodel_rl.datasets.tables.conversion import read_table

        return read_table(path or data, columns or {}, schema)
    if columns:
        raise UserError("columns applies only when data is a DataFrame or a CSV, Parquet or Excel file.")
    if path and path.is_dir():
        minari_directory = offline_formats.find_minari_directory(path)
        return (
            offline_formats.open_minari_directory(minari_directory)
            if minari_directory
            else open_dataset(path)
        )
    if path:
        is_hdf5 = path.suffix.lower() in _HDF5_SUFFIXES
        return convert_arrays(offline_formats.read_hdf5(path) if is_hdf5 else _read_npz(path))
    if isinstance(data, Mapping):
        return convert_arrays(data)
    if _is_instance(data, "minari.MinariDataset"):
        return offline_formats.convert_minari(data)
    if data is not None:
        raise UserError(
            f"data must be a path, a DataFrame, a dict of arrays or a Minari dataset, "
            f"got {type(data).__name__}."
        )
    return None


def _is_instance(value: Any, class_path: str) -> bool:
    """Like `isinstance`, without importing the module of `class_path`."""
    module_name, class_name = class_path.split(".")
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (TypeError, *CORRUPT_NPZ_ERRORS) as error:
        raise UserError(f"{path} is not an .npz file of plain arrays: {error}") from None
