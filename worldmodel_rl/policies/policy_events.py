"""Transfer of a policy's events from the TensorFlow graph to the host."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.events import Event
from worldmodel_rl.policies.actor import PolicyStep
from worldmodel_rl.policies.actor_critic import ActorCritic


class PolicyEvents:
    """The result of `ActorCritic.events` at trace time, flattened into a list of tensors.

    Attributes:
        tensors: The tensors whose values `decode_events` takes. Empty if the policy emits no events.
    """

    def __init__(self, policy: ActorCritic, features: tf.Tensor, policy_step: PolicyStep) -> None:
        self.tensors: list[tf.Tensor] = []
        self._templates: list[tuple[Any, list[str]]] = []  # Each event, with the names of its tensor fields.
        for mask, event in policy.events(features, policy_step):
            tensor_fields = {name: value for name, value in vars(event).items() if tf.is_tensor(value)}
            self.tensors += [mask, *tensor_fields.values()]
            self._templates.append((event, list(tensor_fields)))

    def decode_events(self, arrays: Sequence[np.ndarray]) -> Iterator[tuple[int, Event]]:
        """Yields each emitted event with its batch index. `arrays` are the values of `tensors`."""
        remaining_arrays = iter(arrays)
        for template, field_names in self._templates:
            mask = next(remaining_arrays)
            columns = {name: next(remaining_arrays) for name in field_names}
            for index in np.flatnonzero(mask).tolist():
                fields = {name: column[index] for name, column in columns.items()}
                yield index, dataclasses.replace(template, **fields)
