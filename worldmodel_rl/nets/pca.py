"""Principal component analysis of images."""

import math

import numpy as np
import scipy.linalg
import tensorflow as tf

_MIN_EIGENVALUE_RATIO = 1e-4  # Relative to the largest eigenvalue. Smaller ones are rounding error.


class PCA(tf.Module):
    """Projects images of `image_shape` onto the subspace of their first `component_count` components."""

    def __init__(self, image_shape: tuple[int, ...], component_count: int) -> None:
        self._image_shape = image_shape
        self._image_size = math.prod(image_shape)
        self.mean = tf.Variable(tf.zeros([self._image_size]), trainable=False)
        self.basis = tf.Variable(tf.zeros([self._image_size, component_count]), trainable=False)

    def fit(self, images: np.ndarray) -> None:
        """Fits the basis to `images` [batch, ...].

        The new basis is aligned with the previous one (orthogonal Procrustes), so that networks trained on
        the previous codes remain valid.
        """
        rows = images.reshape(len(images), -1).astype(np.float32)
        self.mean.assign(rows.mean(axis=0))
        rows -= rows.mean(axis=0)
        eigenvalues, eigenvectors = np.linalg.eigh(np.float64(rows @ rows.T))
        eigenvalues = eigenvalues[::-1][: self.basis.shape[1]]
        eigenvectors = eigenvectors[:, ::-1][:, : self.basis.shape[1]]
        indices = np.flatnonzero(eigenvalues > _MIN_EIGENVALUE_RATIO * eigenvalues[0] + 1e-12)
        basis = np.zeros(self.basis.shape, np.float32)
        basis[:, indices] = rows.T @ np.float32(eigenvectors[:, indices] / np.sqrt(eigenvalues[indices]))
        if self.basis.numpy().any():
            basis = basis @ scipy.linalg.orthogonal_procrustes(basis, self.basis.numpy())[0]
        self.basis.assign(basis)

    def encode(self, images: tf.Tensor) -> tf.Tensor:
        """Maps `images` [batch, ...] to codes [batch, component_count]."""
        return (tf.reshape(tf.cast(images, tf.float32), [-1, self._image_size]) - self.mean) @ self.basis

    def decode(self, codes: tf.Tensor) -> tf.Tensor:
        """Reconstructs float32 images from `codes` [batch, component_count]."""
        rows = tf.matmul(codes, self.basis, transpose_b=True) + self.mean
        return tf.reshape(rows, [-1, *self._image_shape])
