"""Batch arithmetic and memory estimates, without torch."""
