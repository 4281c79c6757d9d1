"""The user's own dataset and model, named as `module:callable`."""
