"""Metrics, statistics, rankings and regression checks. Nothing here imports torch."""
