"""Export of lip-sync motion to files: video, animation curves and mouth cues."""
