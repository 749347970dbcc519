"""Training of the shipped lip readers on the GRID corpus."""
