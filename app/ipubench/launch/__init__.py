"""Which instance this process is, and how instances talk to each other."""
