"""Engines that rest on fitted distributions: identified queries, the sensitivity model, and kept mechanisms."""
