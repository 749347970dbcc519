"""Training of the shipped emotion recogniser on CREMA-D and FER+."""
