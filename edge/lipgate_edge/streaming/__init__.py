"""Real-time lip-sync frames for other programs (`lipgate stream`). It uses no gateway and no keys."""
