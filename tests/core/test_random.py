import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from worldmodel_rl.core import nests, random

SEED = tf.constant(7, tf.uint64)


def test_fold_in_matches_splitmix64():
    bits = random.fold_in(tf.constant(0, tf.uint64), tf.range(2)).numpy()
    assert bits.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_uniform_is_identical_under_xla():
    compiled = nests.make_tf_function(lambda seed: random.uniform(seed, [50, 3]))
    np.testing.assert_array_equal(compiled(SEED), random.uniform(SEED, [50, 3]))


@pytest.mark.parametrize(
    ("sample", "distribution"),
    [(random.uniform, "uniform"), (random.normal, "norm"), (random.logistic, "logistic")],
)
def test_samples_follow_distribution(sample, distribution):
    assert stats.kstest(sample(SEED, [20_000]).numpy(), distribution).pvalue > 0.01


def test_categorical_frequencies_match_probabilities():
    logits = tf.broadcast_to(tf.math.log([0.7, 0.0, 0.3]), [10_000, 3])
    assert np.bincount(random.categorical(SEED, logits)) / 10_000 == pytest.approx([0.7, 0, 0.3], abs=0.015)


def test_split_seeds_give_uncorrelated_streams():
    first, second = (random.uniform(seed, [10_000]) for seed in random.split(SEED, 2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
