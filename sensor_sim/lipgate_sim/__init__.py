"""Simulated fleets, attacks and trace replay."""
