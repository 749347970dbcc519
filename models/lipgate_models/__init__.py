"""The face rig, media decoding, inference runtimes and the models."""
