"""Finds the intact records of a corrupt step log, by the magic number and the checksum of their frames."""

import mmap
from collections.abc import Iterator
from compression import zstd
from pathlib import Path

import numpy as np

from worldmodel_rl.replay.rows import FLAG_COLUMNS

HEADER_SIZE = 4
_FRAME_MAGIC = b"\x28\xb5\x2f\xfd"


def get_max_frame_size(dtype: np.dtype) -> int:
    """Returns an upper bound on the compressed size of one row of `dtype`."""
    return 2 * dtype.itemsize + 64


def decode_frame(content: bytes, dtype: np.dtype) -> tuple[np.ndarray, int] | None:
    """Returns the row in the frame at the start of `content` and the frame's size, or None if corrupt."""
    decompressor = zstd.ZstdDecompressor()
    try:
        row_bytes = decompressor.decompress(content, dtype.itemsize + 1)
    except zstd.ZstdError:
        return None
    if not decompressor.eof or len(row_bytes) != dtype.itemsize:
        return None
    return np.frombuffer(row_bytes, dtype), len(content) - len(decompressor.unused_data)


class RecordScanner:
    """Recovers the rows of `dtype` in the file `path`, from the record at `start_offset` on.

    A lost record may belong to any env. The next step of each env is therefore converted to a reset, so that
    no transition spans the gap.

    Attributes:
        row_count: The number of rows recovered so far.
        skipped_bytes: The number of bytes so far that belong to no intact record.
    """

    def __init__(self, path: Path, dtype: np.dtype, start_offset: int) -> None:
        self._path = path
        self._dtype = dtype
        self._start_offset = start_offset
        self.row_count = 0
        self.skipped_bytes = 0

    def iterate_rows(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the offset and the row of each intact record, even if its length header is corrupt."""
        max_frame_size = get_max_frame_size(self._dtype)
        expected_offset = self._start_offset
        envs_since_gap: set[int] | None = None
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            search_offset = expected_offset + HEADER_SIZE
            while (frame_offset := content.find(_FRAME_MAGIC, search_offset)) >= 0:
                decoded = decode_frame(content[frame_offset : frame_offset + max_frame_size], self._dtype)
                if decoded is None:
                    search_offset = frame_offset + 1
                    continue
                row, frame_size = decoded
                offset = frame_offset - HEADER_SIZE
                if offset > expected_offset:
                    self.skipped_bytes += offset - expected_offset
                    envs_since_gap = set()
                if envs_since_gap is not None and row["env"].item() not in envs_since_gap:
                    envs_since_gap.add(row["env"].item())
                    row = _convert_to_reset(row)
                self.row_count += 1
                yield offset, row
                expected_offset = frame_offset + frame_size
                search_offset = expected_offset + HEADER_SIZE
            self.skipped_bytes += len(content) - expected_offset


def _convert_to_reset(row: np.ndarray) -> np.ndarray:
    reset_row = row.copy()
    for name in row.dtype.names or ():
        if name.partition("/")[0] in (*FLAG_COLUMNS, "reward", "action"):
            reset_row[name] = name == "first"
    return reset_row
