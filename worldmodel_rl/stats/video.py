"""Incremental writing of MP4 files. PyAV bundles its codecs, so no ffmpeg installation is required."""

import itertools
from pathlib import Path

import av
import numpy as np

from worldmodel_rl.core.files import make_writable_directory

_MIN_LONG_SIDE = 256
_SEPARATOR_WIDTH = 2
_SEPARATOR_INTENSITY = 128


def make_comparison_frame(real: np.ndarray, simulated: np.ndarray) -> np.ndarray:
    """Concatenates the RGB frames `real` and `simulated` and their absolute difference horizontally."""
    separator = np.full([len(real), _SEPARATOR_WIDTH, 3], _SEPARATOR_INTENSITY, np.uint8)
    difference = np.maximum(real, simulated) - np.minimum(real, simulated)
    return np.hstack([real, separator, simulated, separator, difference])


class VideoWriter:
    """Writes `name-N.mp4` in `directory` at `fps`, with the first unused N. Small frames are upscaled."""

    def __init__(self, directory: Path, name: str, fps: float = 15) -> None:
        make_writable_directory(directory)
        paths = (directory / f"{name}-{number}.mp4" for number in itertools.count())
        self.path = next(path for path in paths if not path.exists())
        self._container = av.open(str(self.path.absolute()), "w")
        self._stream = self._container.add_stream("h264", max(1, round(fps)), {"preset": "veryfast"})
        self._scale = 0

    def add_frame(self, frame: np.ndarray) -> None:
        """Appends `frame`, uint8 [height, width, 3]."""
        if not self._scale:
            # The factor is even, so that 4:2:0 chroma subsampling preserves the color of each pixel.
            self._scale = 2 * -(-_MIN_LONG_SIDE // (2 * max(frame.shape[:2])))
            codec = self._stream.codec_context
            codec.height = self._scale * frame.shape[0]
            codec.width = self._scale * frame.shape[1]
        upscaled = frame.repeat(self._scale, axis=0).repeat(self._scale, axis=1)
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(upscaled, "rgb24")))

    def close(self) -> None:
        """Flushes the encoder and closes the file."""
        with self._container:
            if self._scale:
                self._container.mux(self._stream.encode(None))
