"""The causal graph of a Pyro model, a networkx graph or text, matched to the data's columns."""

from pyrobound.model.reading import Reading, read

__all__ = ["Reading", "read"]
