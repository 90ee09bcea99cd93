"""The networks, the critic and the settings that Hu et al. (2021) published, for the loop in `neural`."""
