"""The evaluation and verification pipeline, shared by the CLI and the Python API."""
