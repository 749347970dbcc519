"""Views of the face rig: landmarks, visemes, blendshapes, FAPs and cartoon mouth shapes."""
