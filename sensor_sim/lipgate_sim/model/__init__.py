"""The simulated building: radio channel, sensors, routes and benign events."""
