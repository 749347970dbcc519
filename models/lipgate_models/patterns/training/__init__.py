"""The recipe of the pattern engine."""
