"""Tune a script: try speed-ups from outside, check what they do to training, and write them as a patch."""
