"""Code that runs in a trial's process before ipubench is imported.

The trial may be of any revision and in any Python environment, so these files never import ipubench at the top.
"""
