"""Keeps a script's Python processes from changing the user's files where no overlay mount does. No torch here."""
