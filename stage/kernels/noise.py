"""Sampling noise as a pure function of (seed, position, token id).

With no generator state, a request samples the same tokens in any batch and on any worker. The
arithmetic is plain 32-bit integer work, so one definition serves Python, numpy, torch and numba.
Triton needs only the constants.
"""

from typing import Any

_WORD = 0xFFFFFFFF
SALT, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B9, 0x7FEB352D, 0x846CA68B
BITS = 23  # the most bits for which `uniform` is exact in float32, and so strictly inside (0, 1)


def scramble(key: Any, counter: Any) -> Any:
    """Hash two 32-bit words into one."""
    x = counter
    for salt in (SALT, key):
        x = x ^ salt
        x = ((x ^ (x >> 16)) * FIRST_FACTOR) & _WORD
        x = ((x ^ (x >> 15)) * SECOND_FACTOR) & _WORD
        x = x ^ (x >> 16)
    return x


def seed_word(seed: int) -> int:
    """Hash a request's seed into one word."""
    return int(scramble((seed >> 32) & _WORD, seed & _WORD))


def key(seed_word: Any, position: Any) -> Any:
    """Return the key with which token ids are hashed at one position of one request."""
    return scramble(seed_word, position)


def uniform(word: Any) -> Any:
    return ((word >> (32 - BITS)) + 0.5) / (1 << BITS)
