"""Questions that take several runs to answer: gate, compare, diagnose and tune."""
