"""Runs a scenario in virtual time, or in real time over MQTT."""
