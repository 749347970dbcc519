"""Loading, running and storing model files."""
