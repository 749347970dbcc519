"""The sensor node service."""
