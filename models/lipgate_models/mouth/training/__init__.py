"""Training of the mouth generator."""
