"""The timed loop, its statistics and the stored result."""
