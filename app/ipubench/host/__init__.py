"""The cores, the memory and the description of this machine."""
