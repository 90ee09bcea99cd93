"""Bounds that take each row by itself. They hold for any query, in any graph."""
