"""The photo avatar: a photo is fitted once, then rendered from the rig's motion or from any 68 landmarks."""
