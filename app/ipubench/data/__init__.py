"""The synthetic dataset, the speech pipeline and users' own datasets."""
