"""Multi-process support, shared by evaluation and training.

`environment` provides the rank, the device and the rendezvous store. On top of it, training uses the
collectives of `worker_group`, and evaluation uses the asynchronous `message_channel`. `launch` spawns
workers without torchrun.
"""
