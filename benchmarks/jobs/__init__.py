"""Three ordinary training scripts, on which claims about scripts are measured. `prepare` sets one up."""
