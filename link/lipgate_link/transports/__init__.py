"""Packet delivery over MQTT and serial ports. Transports are untrusted, and may lose or reorder packets."""
