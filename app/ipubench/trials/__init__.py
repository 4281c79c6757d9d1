"""Pairs of trials that take turns, over any kind of job."""
