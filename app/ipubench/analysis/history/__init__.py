"""Lasting changes in a history of stored results."""
