"""What the data identify, fitted to the data alone. Nothing here knows which end of a query is sought."""
