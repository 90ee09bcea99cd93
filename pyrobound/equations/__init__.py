"""Equations that all units share: `Linear` and `Additive`, fitted on the instruments in the graph."""
