"""Real speech: a WeNet corpus as an endless stream of padded filterbanks and labels."""
