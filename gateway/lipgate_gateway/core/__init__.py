"""The gateway without I/O. `engine` dispatches packets to `sessions`, `audio_gate` and ComDet."""
