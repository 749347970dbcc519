"""Tells whether a reading reports an event, which an honest node may repeat at any rate."""

from collections.abc import Mapping

from lipgate_gateway.comdet.detectors.sensor_readings.quantities import MIN_CHANGES, classify_quantity

SWITCH_VALUES = (0, 1)
EVENT_CHANGE_FACTOR = 2  # times the quantity's minimum change
LEVEL_TIME_CONSTANT_UPDATES = 32

type Readings = Mapping[str, float]


def update_levels(levels: Readings, values: Readings) -> Readings:
    """Return the mean `levels` of a node's quantities, moved towards `values`."""
    return {
        quantity: value + (levels.get(quantity, value) - value) * (1 - 1 / LEVEL_TIME_CONSTANT_UPDATES)
        for quantity, value in values.items()
    }


def reports_event(values: Readings, levels: Readings) -> bool:
    """Return False only if `values` are routine: a temperature or humidity near its level, and no switch."""
    has_ambient_quantity = False
    for quantity, value in values.items():
        kind = classify_quantity(quantity)
        if kind in MIN_CHANGES:
            has_ambient_quantity = True
            if abs(value - levels.get(quantity, value)) >= EVENT_CHANGE_FACTOR * MIN_CHANGES[kind]:
                return True
        elif value in SWITCH_VALUES or (levels and quantity not in levels):
            return True
    return not has_ambient_quantity
