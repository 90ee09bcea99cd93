"""Results, and their summaries, tables, figures and files."""
