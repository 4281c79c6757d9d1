"""A job in a child process that takes steps on request."""
