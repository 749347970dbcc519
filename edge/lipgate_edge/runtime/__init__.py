"""The I/O-free state machine of the appliance, and the code that runs it as a service."""
