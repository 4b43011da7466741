"""Model queries for attacks: batching, pass counts, float32 confirmation and surrogate gradients."""
