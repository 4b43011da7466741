"""The schema and migrations of each stored format. Nothing here imports torch."""
