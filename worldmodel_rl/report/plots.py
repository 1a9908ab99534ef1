"""Plot geometry: axes, ticks and SVG coordinates. `templates/plots.html` renders the SVG."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

type LineStyle = Literal["line", "dashed", "dots", "band"]
type Point = tuple[float, float]

_TARGET_TICK_COUNT = 4
_MAX_POINTS = 400


def format_number(value: float) -> str:
    """Formats `value` with four significant digits, or as an integer for magnitudes from 1e3 to 1e10."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e10 else f"{value + 0.0:.4g}"


def compute_ticks(low: float, high: float) -> list[float]:
    """Returns evenly spaced round values that cover the interval [`low`, `high`]."""
    if high - low <= 1e-9 * max(abs(low), abs(high)):
        low -= abs(low) / 10 or 1
        high += abs(high) / 10 or 1
    magnitude = 10.0 ** math.floor(math.log10((high - low) / _TARGET_TICK_COUNT))
    step = next(
        factor * magnitude
        for factor in (1, 2, 5, 10)
        if factor * magnitude * (_TARGET_TICK_COUNT + 1) >= high - low
    )
    return [i * step for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


@dataclasses.dataclass(frozen=True)
class Series:
    """One curve of a plot.

    Attributes:
        name: The legend label.
        x: The x values.
        y: The y values. A point whose value is None is skipped.
        color_index: An index into the palette of `style.css`.
        style: The line style. A "band" has no line and no legend entry.
        margins: The half-width of the confidence band at each point, or empty for no band.
    """

    name: str
    x: Sequence[float]
    y: Sequence[float | None]
    color_index: int = 0
    style: LineStyle = "line"
    margins: Sequence[float] = ()

    def get_points(self, band_edge: int = 0) -> list[Point]:
        """Returns the points of the curve, or of the band's upper (1) or lower (-1) `band_edge`.

        A long series is subsampled from its end, so that the last point is always included.
        """
        rows = zip(self.x, self.y, self.margins or [0.0] * len(self.x), strict=True)
        points = [(x, y + band_edge * margin) for x, y, margin in rows if y is not None]
        stride = math.ceil(len(points) / _MAX_POINTS) or 1
        return points[::-stride][::-1]


class Tick(NamedTuple):
    """An axis tick. `position` is its SVG coordinate along the axis."""

    position: float
    label: str


@dataclasses.dataclass(frozen=True)
class Plot:
    """Series on shared axes. A plot without any point is falsy."""

    title: str
    x_label: str
    series: Sequence[Series]
    include_zero: bool = False  # Whether the y axis extends to zero.

    # The size of the SVG and the edges of the plot area, in SVG units.
    WIDTH = 434
    HEIGHT = 230
    LEFT = 62
    RIGHT = 398
    TOP = 10
    BOTTOM = 190

    def __bool__(self) -> bool:
        return bool(self.visible_series)

    @property
    def visible_series(self) -> list[Series]:
        """The series that have at least one point."""
        return [series for series in self.series if series.get_points()]

    @property
    def x_ticks(self) -> list[Tick]:
        """The ticks of the x axis, from left to right."""
        return [Tick(self._project_point(x, 0)[0], f"{x:,.7g}") for x in self._tick_values[0]]

    @property
    def y_ticks(self) -> list[Tick]:
        """The ticks of the y axis, from bottom to top."""
        return [Tick(self._project_point(0, y)[1], f"{y:,.7g}") for y in self._tick_values[1]]

    def project_series(self, series: Series, band_edge: int = 0) -> list[Point]:
        """Returns the SVG coordinates of `series.get_points(band_edge)`."""
        return [self._project_point(x, y) for x, y in series.get_points(band_edge)]

    @functools.cached_property
    def _tick_values(self) -> tuple[list[float], list[float]]:
        points = [point for series in self.series for edge in (-1, 1) for point in series.get_points(edge)]
        x_values, y_values = zip(*points, strict=True)
        y_min = min(*y_values, 0 if self.include_zero else math.inf)
        y_max = max(*y_values, 0 if self.include_zero else -math.inf)
        return compute_ticks(min(0, *x_values), max(x_values)), compute_ticks(y_min, y_max)

    def _project_point(self, x: float, y: float) -> Point:
        x_ticks, y_ticks = self._tick_values
        x_fraction = (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0])
        y_fraction = (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return (
            round(self.LEFT + x_fraction * (self.RIGHT - self.LEFT), 1),
            round(self.BOTTOM - y_fraction * (self.BOTTOM - self.TOP), 1),
        )
