"""The demo: a broker, a gateway, a simulated fleet and an elevator panel, and an attack scenario that runs on them."""
