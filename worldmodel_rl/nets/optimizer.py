"""The optimizer of every learner and world model."""

import math
from collections.abc import Callable, Iterable, Mapping

import keras
import tensorflow as tf

from worldmodel_rl.core import nests
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.nets.layers import get_hidden_kernels
from worldmodel_rl.nets.replicas import SINGLE_REPLICA, Replicas
from worldmodel_rl.nets.variables import get_named_variables

_MIN_MUON_DIMENSION = 32
_MAX_MUON_SIZE = 2**18  # For a larger matrix, orthogonalization would cost more than the gradient.
_MUON_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # From Jordan et al. 2024.
_NEWTON_SCHULZ_STEPS = 4
_ADAM_UPDATE_RMS = 0.2  # The typical root mean square of an Adam update (Liu et al. 2025).

type NamedModules = Mapping[str, tf.Module | Mapping[str, tf.Module]]


def orthogonalize(matrices: tf.Tensor) -> tf.Tensor:
    """Approximately orthogonalizes `matrices` [..., m, n] by Newton-Schulz iteration.

    The result has the same singular vectors. Singular values move close to 1, unless they are near 0.
    """
    if matrices.shape[-2] < matrices.shape[-1]:
        return tf.linalg.matrix_transpose(orthogonalize(tf.linalg.matrix_transpose(matrices)))
    result = matrices * tf.math.rsqrt(tf.reduce_sum(tf.square(matrices), [-2, -1], keepdims=True) + 1e-30)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(result, result, transpose_a=True)
        result = linear * result + result @ (cubic * gram + quintic * gram @ gram)
    return result


class MuonAdamOptimizer(tf.Module):
    """Muon for the kernels of hidden layers and Adam for all other variables, with decoupled weight decay.

    Muon (Jordan et al. 2024) gives all singular directions of a gradient the same step size, which helps to
    learn rare events. Keras's implementation does not support the stacked kernels of an ensemble.

    The optimizer state is keyed by variable name, so a checkpoint does not depend on the variables' order.

    Args:
        modules: The modules to train. Their keys are the prefixes of the variable names.
        max_norm: The limit on the global gradient norm; 0 disables clipping.
        weight_decay: The decay of each variable per update, as a multiple of the learning rate.
        exclude: Trainable variables of `modules` that are not updated.
        compile_step: Whether to compile the update with XLA, for a caller that is not compiled itself.
        replicas: Each replica evaluates the loss, and the gradients are averaged.
    """

    def __init__(
        self,
        modules: NamedModules,
        max_norm: float,
        weight_decay: float = 0.0,
        *,
        exclude: Iterable[tf.Variable] = (),
        compile_step: bool = False,
        replicas: Replicas = SINGLE_REPLICA,
    ) -> None:
        self._max_norm = max_norm
        self._weight_decay = weight_decay
        self._replicas = replicas
        self._apply = nests.make_tf_function(self._apply_gradients) if compile_step else self._apply_gradients

        variables = _get_trainable_variables(modules, exclude)
        hidden_ids = {
            id(kernel) for module in _list_modules(modules) for kernel in get_hidden_kernels(module)
        }
        muon_variables = {
            name: variable
            for name, variable in variables.items()
            if id(variable) in hidden_ids and has_muon_shape(variable)
        }
        adam_variables = {
            name: variable for name, variable in variables.items() if name not in muon_variables
        }
        self._named_variables = variables
        self._muon_variables = list(muon_variables.values())
        self._adam_variables = list(adam_variables.values())

        self._adam = keras.optimizers.Adam(beta_2=0.99, epsilon=1e-6, weight_decay=weight_decay or None)
        self._adam.build(self._adam_variables)
        # Keras lists the iteration count, the learning rate, and then both moments of each variable.
        self.iterations, _, *moments = (variable.value for variable in self._adam.variables)
        self.adam_first_moments = dict(zip(adam_variables, moments[0::2], strict=True))
        self.adam_second_moments = dict(zip(adam_variables, moments[1::2], strict=True))
        self.muon_momenta = {
            name: tf.Variable(tf.zeros_like(kernel), trainable=False)
            for name, kernel in muon_variables.items()
        }

    @property
    def optimized_variables(self) -> dict[str, tf.Variable]:
        """The variables that `step` updates, by the names that key the optimizer state."""
        return dict(self._named_variables)

    @property
    def step_count(self) -> tf.Tensor:
        """The number of updates applied so far."""
        return tf.convert_to_tensor(self.iterations)

    def step(
        self, loss: Callable[[], tuple[tf.Tensor, Nest]], learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, Nest]:
        """Applies one update that minimizes the first result of `loss`.

        Returns:
            The global gradient norm before clipping, and the second result of `loss`.
        """

        def compute_gradients() -> tuple[list[tf.Tensor], Nest]:
            with tf.GradientTape() as tape:
                value, details = loss()
            variables = self._muon_variables + self._adam_variables
            gradients = tape.gradient(value, variables, unconnected_gradients="zero")
            return [tf.convert_to_tensor(gradient) for gradient in gradients], details

        gradients, details = self._replicas.run_and_average(compute_gradients)
        return self._apply(gradients, learning_rate), details

    def _apply_gradients(self, gradients: list[tf.Tensor], learning_rate: tf.Tensor) -> tf.Tensor:
        """Applies `gradients`, which list the Muon variables first, and returns their global norm."""
        norm = tf.linalg.global_norm(gradients)
        if self._max_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, self._max_norm, norm)
        muon_names = [name for name in self._named_variables if name in self.muon_momenta]
        for name, gradient in zip(muon_names, gradients, strict=False):
            kernel = self._named_variables[name]
            momentum = self.muon_momenta[name]
            momentum.assign(_MUON_MOMENTUM * momentum + gradient)
            direction = orthogonalize(gradient + _MUON_MOMENTUM * momentum)
            scale = _ADAM_UPDATE_RMS * math.sqrt(max(kernel.shape[-2:]))
            kernel.assign_sub(learning_rate * (scale * direction + self._weight_decay * kernel))
        self._adam.learning_rate = learning_rate
        self._adam.apply(gradients[len(muon_names) :])
        return norm


def has_muon_shape(kernel: tf.Variable) -> bool:
    """Returns whether `kernel` [..., m, n] is wide enough to benefit from Muon and small enough for it."""
    shape = kernel.shape[-2:]
    return bool(min(shape, default=0) >= _MIN_MUON_DIMENSION and math.prod(shape) <= _MAX_MUON_SIZE)


def _list_modules(modules: NamedModules) -> list[tf.Module]:
    return [
        module
        for value in modules.values()
        for module in (value.values() if isinstance(value, Mapping) else [value])
    ]


def _get_trainable_variables(modules: NamedModules, exclude: Iterable[tf.Variable]) -> dict[str, tf.Variable]:
    """Returns the non-empty trainable variables by name, in the order of `trainable_variables`."""
    names = {id(variable): name for name, variable in get_named_variables(modules).items()}
    excluded_ids = set(map(id, exclude))
    variables = [variable for module in _list_modules(modules) for variable in module.trainable_variables]
    # A trainable variable that only a private attribute of a library module refers to has no name.
    return {
        names.get(id(variable), f"unnamed/{index}"): variable
        for index, variable in enumerate(variables)
        if variable.shape.num_elements() and id(variable) not in excluded_ids
    }
