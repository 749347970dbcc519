"""The device side of the protocol. Only `runner` uses threads or the system clock."""
