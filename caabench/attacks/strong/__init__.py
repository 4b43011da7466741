"""caabench's own staged search, the attack `strong`."""
