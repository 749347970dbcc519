"""The recipe of the lip-sync network."""
