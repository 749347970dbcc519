"""Transports: the embedded MQTT broker, its credentials, and the connections to brokers and serial ports."""
