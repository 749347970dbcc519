"""Speech to face by patterns: LPC, RASTA-PLP and prosodic features select among clusters of MPEG-4 FAPs."""
