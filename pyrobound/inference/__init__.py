"""Sampling error: what each engine says of it, joint draws of it, and the intervals that those give."""
