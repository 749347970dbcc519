"""Signal processing that the audio models share."""
