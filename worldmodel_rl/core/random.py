"""Stateless random numbers that are identical in eager mode, in a graph and under XLA.

TensorFlow's stateless samplers differ with and without XLA, and under XLA on a CPU its default generator
costs about 60 ns per number, more than the networks of a simulated step. This module uses SplitMix64 (Steele,
Lea and Flood 2014) as a counter-based generator: a few integer operations that XLA fuses into their consumer.

A seed is a uint64 scalar. Use each seed once: either split it or sample from it.
"""

import zlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

type Seed = tf.Tensor
type Shape = Sequence[int] | tf.TensorShape

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MANTISSA_BITS = 23


def make_host_generator(*labels: int | str) -> np.random.Generator:
    """Returns an independent NumPy generator for `labels`, such as `(seed, "model", epoch)`."""
    entropy = [zlib.crc32(label.encode()) if isinstance(label, str) else int(label) for label in labels]
    return np.random.default_rng(entropy)


def sample_seed(generator: np.random.Generator) -> Seed:
    """Samples an in-graph seed from the host `generator`."""
    return tf.constant(generator.integers(2**64, dtype=np.uint64))


def fold_in(seed: Seed, counter: tf.Tensor | int) -> Seed:
    """Returns the 64-bit word at index `counter` of the stream that starts at `seed`."""
    bits = seed + (tf.cast(counter, tf.uint64) + 1) * _GOLDEN_GAMMA
    bits = _xor_shift(bits, 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = _xor_shift(bits, 27) * np.uint64(0x94D049BB133111EB)
    return _xor_shift(bits, 31)


def split(seed: Seed, count: int) -> list[Seed]:
    """Derives `count` independent seeds from `seed`."""
    return tf.unstack(fold_in(seed, tf.range(count)))


def uniform(seed: Seed, shape: Shape) -> tf.Tensor:
    """Samples float32 values of `shape` in the open interval (0, 1), so that their logarithms are finite."""
    bits = fold_in(seed, tf.range(int(np.prod(shape))))
    mantissa = tf.cast(tf.bitwise.right_shift(bits, np.uint64(64 - _MANTISSA_BITS)), tf.int32)
    return tf.reshape((tf.cast(mantissa, tf.float32) + 0.5) / 2**_MANTISSA_BITS, shape)


def integers(seed: Seed, shape: Shape, stop: tf.Tensor | int) -> tf.Tensor:
    """Samples int32 values of `shape` uniformly from [0, `stop`)."""
    return tf.minimum(tf.cast(uniform(seed, shape) * tf.cast(stop, tf.float32), tf.int32), stop - 1)


def normal(seed: Seed, shape: Shape) -> tf.Tensor:
    """Samples float32 values of `shape` from the standard normal distribution."""
    return np.sqrt(2, dtype=np.float32) * tf.math.erfinv(2 * uniform(seed, shape) - 1)


def logistic(seed: Seed, shape: Shape) -> tf.Tensor:
    """Samples standard logistic noise of `shape`. A logit exceeds it with probability sigmoid(logit)."""
    sample = uniform(seed, shape)
    return tf.math.log(sample / (1 - sample))


def categorical(seed: Seed, logits: tf.Tensor) -> tf.Tensor:
    """Samples an int32 index into the last axis of `logits` with the Gumbel-max trick."""
    return tf.argmax(logits + _sample_gumbel(seed, logits.shape), axis=-1, output_type=tf.int32)


def one_hot(seed: Seed, logits: tf.Tensor, axis: int = -1) -> tf.Tensor:
    """Samples a float32 one-hot vector along `axis` of `logits`. Tied entries get equal weights."""
    scores = logits + _sample_gumbel(seed, logits.shape)
    is_maximum = tf.cast(scores == tf.reduce_max(scores, axis, keepdims=True), tf.float32)
    return is_maximum / tf.reduce_sum(is_maximum, axis, keepdims=True)


def _sample_gumbel(seed: Seed, shape: Shape) -> tf.Tensor:
    return -tf.math.log(-tf.math.log(uniform(seed, shape)))


def _xor_shift(bits: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, np.uint64(shift)))
