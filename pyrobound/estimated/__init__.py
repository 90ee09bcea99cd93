"""Engines that rest on fitted laws: identified queries, the sensitivity model, and kept mechanisms."""
