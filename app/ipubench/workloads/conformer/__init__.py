"""The Conformer speech recogniser, on synthetic data or on a corpus in WeNet's formats."""
