"""Where a job runs: the backend protocol, the registry, and one folder for each kind of device."""
