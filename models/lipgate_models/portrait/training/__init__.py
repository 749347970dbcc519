"""Training of the personal whole-face generator."""
