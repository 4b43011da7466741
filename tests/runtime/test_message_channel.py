import numpy as np
import pytest
import torch

from caabench.runtime.distributed.environment import ProcessRank
from caabench.runtime.distributed.message_channel import MessageChannel


def test_large_messages_are_reassembled_and_invalid_signatures_are_rejected():
    store, message = torch.distributed.HashStore(), np.random.default_rng(0).bytes(9 * 2**20)
    main = MessageChannel(store, ProcessRank(0, 2), b"secret")
    MessageChannel(store, ProcessRank(1, 2), b"secret").send(message)
    assert list(main.receive()) == [(1, message)]
    assert store.num_keys() == 1  # only the message counter is left
    MessageChannel(store, ProcessRank(1, 2), b"guess").send("forged")
    with pytest.raises(OSError, match="another program"):
        list(main.receive())
