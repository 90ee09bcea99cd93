"""Bounds for discrete problems, from linear and polynomial programmes over response types."""
