"""Search algorithms. They query the model through a QueryEngine and perform no I/O."""
