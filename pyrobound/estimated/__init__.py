"""Closed forms on fitted distributions: adjustment, g-computation, sensitivity models, trimming and transport."""
