"""What ipubench measures: a config or a script, as two kinds of one job."""
