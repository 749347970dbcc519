"""Scores a run, and presents it as text, JSON or HTML."""
