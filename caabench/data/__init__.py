"""Datasets of labelled images: arrays, directories, parquet files and named benchmarks."""
