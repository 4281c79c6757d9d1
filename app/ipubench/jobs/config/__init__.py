"""A config as a job: a workload assembled on a backend, and the server and client of its trials."""
