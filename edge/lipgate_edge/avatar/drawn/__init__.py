"""The built-in character, rendered from vector shapes.

Coordinates are in design units: the origin is between the eyes, y increases downwards, and the face is about 240 units
wide. A point is a complex number, so a similarity transform is one multiplication and one addition.
"""
