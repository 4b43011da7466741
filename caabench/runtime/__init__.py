"""Devices, batching, distributed workers, progress, atomic files and downloads."""
