import torch
from hypothesis import given
from hypothesis import strategies as st

from caabench.threats.witnesses import (
    decode_noise,
    describe_witness,
    encode_noise,
    round_noise,
)

seeds = st.integers(0, 2**16)


@given(seeds, st.floats(1e-4, 0.5), st.booleans())
def test_noise_encoding_is_lossless_and_uses_one_byte_after_rounding(seed, epsilon, rounded):
    noise = (2 * torch.rand(3, 4, 5, generator=torch.Generator().manual_seed(seed)) - 1) * epsilon
    noise = round_noise(noise, epsilon) if rounded else noise
    (stored,) = encode_noise(noise[None], epsilon)
    assert len(stored) == (60 if rounded else 240)
    assert torch.equal(decode_noise(stored, epsilon, noise.shape), noise)


def test_describe_witness_lists_the_steps():
    witness = [("rotation", -10.0), ("linf", torch.tensor([0.0, -8 / 255]))]
    assert describe_witness(witness) == "rotate by -10.0°, then add noise of up to 8/255"
