"""Assembles one job from its config, and measures it."""
