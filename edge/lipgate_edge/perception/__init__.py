"""Presence detection, lip reading and emotion recognition, on a live camera and microphone or on files."""
