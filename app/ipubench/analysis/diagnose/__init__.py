"""What holds a job back, where that is, and what it costs."""
