"""A user's unchanged training script as a trial: its processes, and what the probe in them reports."""
