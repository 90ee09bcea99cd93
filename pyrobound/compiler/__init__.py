"""From a graph to a Pyro model: shared latent sites, hypernetworks and response nets."""
