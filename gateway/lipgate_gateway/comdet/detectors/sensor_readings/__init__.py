"""The detector of falsified sensor readings."""
