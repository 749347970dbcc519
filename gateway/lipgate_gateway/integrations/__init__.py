"""Optional inputs and outputs of the gateway. Each is off until it is configured."""
