"""Cross-fitted conditional means and probabilities. Nothing here knows which end of a query is sought."""
