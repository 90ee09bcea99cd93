"""The gradient loop: a compiled Pyro model, trained against a critic."""
