"""The smallest change of a reading that can be anomalous."""

from typing import Any

import numpy as np

from lipgate_gateway.comdet.detectors.sensor_readings.quantities import MIN_CHANGES, QuantityKind
from lipgate_gateway.comdet.detectors.sensor_readings.series_table import (
    MEDIUM_HORIZON,
    Array,
    ReadingSeries,
    SeriesTable,
)

MIN_RELATIVE_CHANGE = 0.03
ZERO_CELSIUS_KELVIN = 273.15

# For quantities that are not in MIN_CHANGES.
RANGE_FACTOR = 2
UNKNOWN_MIN_RELATIVE_CHANGE = 0.1
MIN_CHANGING_FRACTION = 1 / 2  # of readings; excludes switches
MIN_REVERSING_FRACTION = 1 / 16  # of readings; excludes counters


class MinChangeEstimator:
    """For an unknown quantity, derives the minimum change from the range that the fleet's quartiles have covered."""

    def __init__(self, table: SeriesTable) -> None:
        self._table = table
        self._ranges: dict[int, tuple[float, float]] = {}  # by quantity ID

    def estimate_min_changes(self, rows: Array, values: Array) -> Array:
        """Return the minimum change of each row, or NaN for a row that is not evaluated. Updates the ranges."""
        table = self._table
        min_changes = table.min_change[rows]
        magnitudes = np.abs(values - table.residual[rows, MEDIUM_HORIZON])
        is_unknown = np.isnan(min_changes)
        if np.count_nonzero(is_unknown):
            indices_by_quantity: dict[int, list[int]] = {}
            quantity_ids = table.quantity_id[rows[is_unknown]].tolist()
            for index, quantity_id in zip(is_unknown.nonzero()[0].tolist(), quantity_ids, strict=True):
                indices_by_quantity.setdefault(quantity_id, []).append(index)
            for quantity_id, indices in indices_by_quantity.items():
                low, high = self._ranges.get(quantity_id, (np.inf, -np.inf))
                min_changes[indices] = RANGE_FACTOR * (high - low) if high > low else np.nan
                sorted_values = sorted(values[indices].tolist())
                quartile = len(indices) // 4
                self._ranges[quantity_id] = (min(low, sorted_values[quartile]), max(high, sorted_values[~quartile]))
            estimates = np.maximum(min_changes, UNKNOWN_MIN_RELATIVE_CHANGE * magnitudes)
            min_changes[is_unknown] = np.where(self._is_continuous(rows), estimates, np.nan)[is_unknown]
        result: Array = apply_relative_minimum(min_changes, magnitudes)
        return result

    def _is_continuous(self, rows: Array) -> Array:
        rise_counts = self._table.rise_count[rows]
        fall_counts = self._table.fall_count[rows]
        reading_counts = self._table.reading_count[rows]
        changes_often: Array = rise_counts + fall_counts > MIN_CHANGING_FRACTION * reading_counts
        reverses_often: Array = np.minimum(rise_counts, fall_counts) > MIN_REVERSING_FRACTION * reading_counts
        return changes_often & reverses_often

    def get_range(self, series: ReadingSeries) -> list[float]:
        """Return `[low, high]` for the series' quantity, or `[]`."""
        return list(self._ranges.get(int(self._table.quantity_id[series.row]), ()))

    def extend_range(self, series: ReadingSeries, values: list[float]) -> None:
        if bounds := self.get_range(series) + values:
            self._ranges[int(self._table.quantity_id[series.row])] = (min(bounds), max(bounds))


def apply_relative_minimum(min_changes: Any, magnitudes: Any) -> Any:
    """Raise `min_changes` (arrays or scalars) to MIN_RELATIVE_CHANGE of the value, allowing for kelvin."""
    scale_origins = np.where(min_changes == MIN_CHANGES[QuantityKind.TEMPERATURE], ZERO_CELSIUS_KELVIN, 0.0)
    return np.maximum(min_changes, MIN_RELATIVE_CHANGE * np.minimum(magnitudes, np.abs(magnitudes - scale_origins)))
