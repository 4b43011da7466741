COMPOSITE_ATTACKS = ["random", "scheduled", "fixed", "joint", "grid", "strong"]
