"""The events that the appliance reports to its controller, and prints with `--json`."""

from collections.abc import Callable

# A flat JSON object whose "event" key is the event's name. docs/appliance.md lists the names and their fields.
type ControllerEvent = dict[str, bool | int | float | str | None]
type EventListener = Callable[[ControllerEvent], object]
