"""The append-only file of real steps. A crash can lose only the record that is being written.

`layout.json` holds the NumPy structured dtype of a row. `steps.log` is a sequence of records, each a
little-endian uint32 length followed by a Zstandard frame of that many bytes, which holds one row.
"""

import errno
import itertools
import logging
import os
import shutil
import struct
import threading
import time
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import Any

import numpy as np

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import (
    atomic_write,
    make_writable_directory,
    read_json,
    translate_file_errors,
    write_json,
)
from worldmodel_rl.replay.recovery import RecordScanner, decode_frame, get_max_frame_size

LOG_FILENAME = "steps.log"
_RECORD_HEADER = struct.Struct("<I")
_SYNC_INTERVAL_SECONDS = 5.0
_MIN_RESERVE_BYTES = 2**16
_RESERVED_ROW_COUNT = 8
_LAYOUT_FILENAME = "layout.json"
_COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}

_logger = logging.getLogger(__name__)


def read_row_dtype(directory: Path) -> np.dtype:
    """Returns the dtype of the rows stored in `directory`, or raises `UserError` if it has no step log."""
    layout_path = directory / _LAYOUT_FILENAME
    if not layout_path.exists():
        raise UserError(f"There are no stored steps in {directory}.")
    fields: list[Any] = [
        (name, dtype, tuple(shape)) for name, dtype, shape in read_json(layout_path)["fields"]
    ]
    return np.dtype(fields)


class StepLog:
    """Appends rows of `dtype` to the log in `directory`, and reads them back by byte offset.

    Attributes:
        is_corrupt: Whether `iterate_rows` has found a corrupt or incomplete record.
    """

    def __init__(self, directory: Path, dtype: np.dtype, writable: bool = True) -> None:
        fields = [[name, dtype[name].base.str, list(dtype[name].shape)] for name in dtype.names or ()]
        if writable and not (directory / _LAYOUT_FILENAME).exists():
            write_json(directory / _LAYOUT_FILENAME, {"fields": fields})
        if read_row_dtype(directory) != dtype:
            raise UserError(
                f"The steps in {directory} were recorded with different observation or action spaces than "
                "the env's."
            )
        self.dtype = dtype
        self._path = directory / LOG_FILENAME
        self.is_corrupt = False
        self._read_offset = 0
        if writable:
            make_writable_directory(directory)
        with translate_file_errors(self._path, "write" if writable else "read"):
            self._file = self._path.open("a+b", buffering=0) if writable else self._path.open("rb")
        # This file reserves disk space for the steps that are being written when the disk fills up.
        self._reserve_path = directory / "reserve" if writable else None
        if self._reserve_path:
            reserve_bytes = max(_MIN_RESERVE_BYTES, _RESERVED_ROW_COUNT * dtype.itemsize)
            self._reserve_path.write_bytes(os.urandom(reserve_bytes))
        self._compressor = zstd.ZstdCompressor(options=_COMPRESSION_OPTIONS)
        self._has_lost_rows = False
        self._file_lock = threading.Lock()
        self._last_sync_time = time.monotonic()

    def iterate_rows(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the offset and the row of each intact record, and logs a warning if there are others.

        A writable log is then rewritten without them, after it is copied to `steps.log.damaged-N`.
        """
        offset = 0
        file_size = self._path.stat().st_size
        while offset < file_size:
            if record := self._read_record(offset):
                row, record_size = record
                yield offset, row
                offset += record_size
                self._read_offset = offset
                continue
            self.is_corrupt = True
            scanner = RecordScanner(self._path, self.dtype, offset)
            if self._file.writable():
                backup_path = self._repair_file(offset, scanner)
                file_size = self._path.stat().st_size
                self._warn_of_corruption(offset, scanner, f"The original file is kept as {backup_path}.")
            else:
                yield from scanner.iterate_rows()
                self._warn_of_corruption(offset, scanner, "The file was not modified.")
                return

    def iterate_new_rows(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the offset and the row of each record that another process has appended since the last read.

        A record that is still being written is left for the next call.
        """
        file_size = self._path.stat().st_size
        while self._read_offset < file_size:
            offset = self._read_offset
            if not (record := self._read_record(offset)):
                if file_size - offset > _RECORD_HEADER.size + get_max_frame_size(self.dtype):
                    raise self._make_corruption_error(offset)
                return
            self._read_offset += record[1]
            yield offset, record[0]

    def append(self, rows: np.ndarray, *, sync_if_due: bool = True) -> list[int]:
        """Writes `rows` unbuffered, so that they survive a crash of this process. Returns their offsets.

        With `sync_if_due`, it also calls `sync` every few seconds.
        """
        relative_offsets = []
        records = bytearray()
        content = memoryview(rows.tobytes())
        row_size = self.dtype.itemsize
        for start in range(0, len(content), row_size):
            relative_offsets.append(len(records))
            records += self._encode_record(content[start : start + row_size])
        with self._file_lock:
            end_offset = self._file.seek(0, os.SEEK_END)
            try:
                self._write_bytes(records)
            except OSError:
                self._retry_with_reserve(end_offset, records)
                raise
        if sync_if_due and time.monotonic() - self._last_sync_time > _SYNC_INTERVAL_SECONDS:
            self.sync()
        return [end_offset + offset for offset in relative_offsets]

    def read(self, offset: int) -> np.ndarray:
        """Returns the row at byte `offset` as an array of length 1."""
        if record := self._read_record(offset):
            return record[0]
        # `RecordScanner` also yields the offsets of intact frames that have a corrupt length header.
        content = self._read_bytes(offset + _RECORD_HEADER.size, get_max_frame_size(self.dtype))
        if frame := decode_frame(content, self.dtype):
            return frame[0]
        raise self._make_corruption_error(offset)

    def sync(self) -> None:
        """Flushes the file to the storage device, so that all rows survive a power failure."""
        os.fsync(self._file.fileno())
        self._last_sync_time = time.monotonic()

    def clear(self) -> None:
        """Deletes all records."""
        self._file.truncate(0)

    def close(self) -> None:
        """Flushes and closes the file, and deletes the reserve file."""
        with self._file:
            if self._file.writable():
                self.sync()
        if self._reserve_path:
            self._reserve_path.unlink(missing_ok=True)

    def _make_corruption_error(self, offset: int) -> UserError:
        return UserError(f"{self._path} became corrupt at byte {offset}. Resume to recover its other steps.")

    def _write_bytes(self, content: bytearray) -> None:
        if self._has_lost_rows:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._path))
        remaining = memoryview(content)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]

    def _retry_with_reserve(self, end_offset: int, records: bytearray) -> None:
        """Deletes the reserve file and writes `records` at `end_offset` again.

        If that fails too, all later writes fail, so that no row follows a missing one.
        """
        if self._reserve_path and not self._has_lost_rows:
            self._file.truncate(end_offset)
            self._reserve_path.unlink(missing_ok=True)
            try:
                self._write_bytes(records)
            except OSError:
                self._has_lost_rows = True

    def _encode_record(self, row_bytes: bytes | memoryview) -> bytes:
        frame = self._compressor.compress(row_bytes, self._compressor.FLUSH_FRAME)
        return _RECORD_HEADER.pack(len(frame)) + frame

    def _read_record(self, offset: int) -> tuple[np.ndarray, int] | None:
        """Returns the row at `offset` and the size of its record, or None if it is corrupt or incomplete."""
        length = int.from_bytes(self._read_bytes(offset, _RECORD_HEADER.size), "little")
        if length > get_max_frame_size(self.dtype):
            return None
        frame = decode_frame(self._read_bytes(offset + _RECORD_HEADER.size, length), self.dtype)
        return (frame[0], _RECORD_HEADER.size + length) if frame and frame[1] == length else None

    def _read_bytes(self, offset: int, count: int) -> bytes:
        with self._file_lock:
            self._file.seek(offset)
            return self._file.read(count)

    def _repair_file(self, intact_size: int, scanner: RecordScanner) -> Path:
        """Replaces the bytes after `intact_size` with the rows of `scanner`. Returns the backup's path."""
        backup_paths = (self._path.with_name(f"{LOG_FILENAME}.damaged-{n}") for n in itertools.count(1))
        backup_path = next(path for path in backup_paths if not path.exists())
        with atomic_write(backup_path) as backup_file:
            self._file.seek(0)
            shutil.copyfileobj(self._file, backup_file)
        with atomic_write(self._path) as file:
            self._file.seek(0)
            shutil.copyfileobj(self._file, file)
            self._file.close()
            file.seek(intact_size)
            file.truncate()
            file.writelines(self._encode_record(row.tobytes()) for _, row in scanner.iterate_rows())
        self._file = self._path.open("a+b", buffering=0)
        return backup_path

    def _warn_of_corruption(self, offset: int, scanner: RecordScanner, outcome: str) -> None:
        _logger.warning(
            "%s is corrupt or incomplete at byte %d: the rows in %d bytes are lost. All earlier rows and %d "
            "later rows were recovered. %s",
            self._path,
            offset,
            scanner.skipped_bytes,
            scanner.row_count,
            outcome,
        )
