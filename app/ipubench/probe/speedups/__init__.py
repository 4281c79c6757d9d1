"""Changes that can speed up any model. Each is one file that imports only torch, so a user can copy it."""
