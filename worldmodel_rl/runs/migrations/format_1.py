"""Locates variables in the weights files of format 1. This module holds all of that format's names.

Format 1 differs from the current format in three ways:

- It lacks the variables that a user's module holds in private attributes or Keras sublayers.
- Many attributes had other names, and therefore so did the arrays.
- An optimizer stored its state by position. `moments` held Adam's iteration count, its learning rate and
  then both moments of each variable, and `momenta` held the Muon momenta. The variables were in the order of
  `tf.Module.trainable_variables`, which sorts by the attribute names of format 1.

Names are translated along the live module tree and by class, so the attributes of a user's own modules keep
their names, while the library's modules inside them are translated.
"""

import logging
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from worldmodel_rl.nets.optimizer import MuonAdamOptimizer, has_muon_shape
from worldmodel_rl.nets.variables import (
    CAPTURED_ATTRIBUTE,
    PathSegment,
    VariablePath,
    format_path,
    is_private_path,
    iterate_variables,
)

_logger = logging.getLogger(__name__)

# The keys of the mapping that is given to `load_weights`: current key -> key in format 1.
RENAMED_ROOT_KEYS = {
    "training_state": "counters",
    "real_env_phase": "reality",
    "model_based_phase": "imagination",
}

# Class name -> current attribute -> attribute in format 1. An entry also applies to subclasses.
# `None` marks an attribute that format 1 lacks: its variables keep their initial values.
RENAMED_ATTRIBUTES: dict[str, dict[str, str | None]] = {
    "TrainingState": {"replay_size": "rows", "epochs_without_improvement": "epochs_in_vain"},
    "ModelBasedPhase": {
        "is_model_trained": "trained",
        "completed_updates": "updates_done",
        "completed_rollouts": "rollouts_done",
        "model_trainer": "trainer",
        "model_evaluator": "check",
    },
    "Learner": {"optimizer": "optimiser"},
    "ModelTrainer": {"optimizer": "optimiser"},
    "ActionHead": {"raw_log_std": "spread"},
    "ValueHead": {"update_count": "updates"},
    "MultiAgentPolicy": {"agent_torsos": "bodies"},
    "Normalizer": {"std": "spread"},
    "VectorEncoder": {"normalizer": "normaliser", "image_pcas": "pictures"},
    "MovingAverageEncoder": {"trace_normalizer": "scales"},
    "VectorModel": {
        "delta_normalizer": "change",
        "joint_torso": "judge",
        "mixture_head": "modes",
        "outcome_head": "outcome",
    },
    "RewardTerminationHead": {
        "class_mean": "centre",
        "class_std": "spread",
        "class_min": "low",
        "class_max": "high",
        "median_reward": "usual_reward",
        "termination_seen": "ending_seen",
    },
    "PixelModel": {
        "action_film": "action",
        "binary_latent": "bits",
        "contracting_path": "contraction",
        "expanding_path": "expansion",
        "latent_film": "from_bits",
        "outcome_head": "outcome",
        "pixel_head": "pixels",
        "summary_layer": "summarise",
        "update_count": "updates",
    },
    "DiscreteLatent": {"posterior_hidden": "reading", "prior_initializer": "start", "unet_encoder": "tower"},
    "L2PixelHead": {"uncertainty_output": "wrong"},
    "UNetEncoder": {"row_embedding": "rows", "column_embedding": "columns"},
    "PixelState": {"recurrent_state": "memory", "uncertainty": "doubt"},
    "ObjectEncoder": {
        "perception": "vision",
        "feature_mean": "centre",
        "feature_scale": "gain",
        "fitted_row_count": "fitted_rows",
    },
    "ObjectPerception": {"slot_class": "slot_kind", "obstacle_map": "relief"},
    "Detector": {"terrain_mask": "watched", "noise_area": "speck"},
    "Tracker": {
        "appearances": "looks",
        "mismatch_cost": "mismatch",
        "initial_position": "home",
        "median_size": "usual_size",
        "max_speed": "stride",
        "max_missed_frames": "patience",
    },
    "AppearanceClusters": {
        "color": "colour",
        "min_position": "low",
        "max_position": "high",
        "is_unused": "unused",
    },
    "Renderer": {"colors": "colours"},
    "ObjectModel": {
        "embed_context": "from_context",
        "embed_identity": "from_identity",
        "embed_outcome": "from_outcome",
        "embed_slot": "from_slot",
        "summary_layer": "summarise",
        "visitation": "ground",
        "proximity": "encounters",
    },
    "VisitationMap": {"visited": "trodden"},
    "ObjectState": {
        "missed_frames": "missed",
        "size_delta": "growth",
        "mean_velocity": "drift",
        "idle_steps": "idle",
        "steps_since_event": "calm",
    },
}

# For `read_array_length`, which runs before the modules exist: current suffix -> suffix in format 1.
RENAMED_SUFFIXES = {"perception/slot_class": "vision/slot_kind"}

type _SortKey = list[tuple[Any, ...]]


def map_variable_names(modules: Mapping[str, tf.Module]) -> dict[str, str]:
    """Returns the format-1 array name for each variable name under `modules`.

    Variables that did not exist in format 1 are omitted.
    """
    stored_names = {}
    sort_keys: dict[int, _SortKey] = {}
    optimizers: dict[tuple[str, str], MuonAdamOptimizer] = {}
    lost_names = []
    for path, variable in iterate_variables(modules):
        is_captured = any(segment.key == CAPTURED_ATTRIBUTE for segment in path)
        if is_captured or is_private_path(path):
            lost_names.append(format_path(path))
        stored_path = None if is_captured else _translate_path(path)
        if stored_path is None:
            sort_keys.setdefault(id(variable), [])
        elif (depth := _find_optimizer(path)) is not None:
            optimizers[format_path(path[:depth]), format_path(stored_path[:depth])] = path[depth].parent
        else:
            # A variable in a private attribute was not stored, but its optimizer state was.
            if not is_private_path(path):
                stored_names[format_path(path)] = format_path(stored_path)
            # `trainable_variables` lists a shared variable at its first path.
            sort_key = _make_sort_key(stored_path)
            sort_keys[id(variable)] = min(sort_keys.get(id(variable)) or sort_key, sort_key)
    for (prefix, stored_prefix), optimizer in optimizers.items():
        for name, stored_name in _map_optimizer_state(optimizer, sort_keys).items():
            stored_names[f"{prefix}/{name}"] = f"{stored_prefix}/{stored_name}"
    if lost_names:
        _logger.warning(
            "Version 0.1.0 did not save these variables, so they have their initial values: %s. "
            "Train the run further to restore its performance.",
            ", ".join(lost_names),
        )
    return stored_names


def _translate_path(path: VariablePath) -> VariablePath | None:
    """Returns `path` with the keys of format 1, or None if format 1 lacks the variable."""
    root, *segments = path
    translated = [root._replace(key=RENAMED_ROOT_KEYS.get(root.key, root.key))]
    translated += [segment._replace(key=_translate_key(segment)) for segment in segments]
    return None if any(segment.key is None for segment in translated) else tuple(translated)


def _translate_key(segment: PathSegment) -> Any:
    # `__class__`, unlike `type`, sees through the proxy in which `tf.Module` wraps a named tuple.
    for cls in segment.parent.__class__.__mro__:
        renamed = RENAMED_ATTRIBUTES.get(cls.__name__, {})
        if cls.__module__.startswith("worldmodel_rl.") and segment.key in renamed:
            return renamed[segment.key]
    return segment.key


def _find_optimizer(path: VariablePath) -> int | None:
    """Returns the index of the segment of `path` whose parent is an optimizer, if any."""
    indices = (index for index, segment in enumerate(path) if isinstance(segment.parent, MuonAdamOptimizer))
    return next(indices, None)


def _make_sort_key(path: VariablePath) -> _SortKey:
    """Orders paths as `tf.Module` does: a module's own variables, then its submodules, each by attribute."""
    keys_by_module: list[list[Any]] = [[]]
    for parent, key in path:
        if isinstance(parent, tf.Module):
            keys_by_module.append([])
        keys_by_module[-1].append(key)
    return [(keys is not keys_by_module[-1], *keys) for keys in keys_by_module]


def _map_optimizer_state(optimizer: MuonAdamOptimizer, sort_keys: Mapping[int, _SortKey]) -> dict[str, str]:
    """Returns the positional format-1 name for each state variable of `optimizer`, relative to it.

    `sort_keys` is indexed by variable id. It is empty for a variable that format 1 lacks, and absent for one
    that is not under the loaded modules. In that case the current order is the best estimate.
    """
    variables = optimizer.optimized_variables
    names = [name for name, variable in variables.items() if sort_keys.get(id(variable)) != []]
    if all(id(variables[name]) in sort_keys for name in names):
        # The auxiliary heads followed the policy.
        names.sort(key=lambda name: (name.startswith("auxiliary/"), sort_keys[id(variables[name])]))
    # Format 1 also gave Muon a user's kernel whose `tf.Variable.name` started with "hidden".
    muon_names = [
        name
        for name in names
        if name in optimizer.muon_momenta
        or (variables[name].name.startswith("hidden") and has_muon_shape(variables[name]))
    ]
    stored_names = {"iterations": "moments/0"}
    for index, name in enumerate(muon_names):
        if name in optimizer.muon_momenta:
            stored_names[f"muon_momenta/{name}"] = f"momenta/{index}"
    for index, name in enumerate(name for name in names if name not in muon_names):
        stored_names[f"adam_first_moments/{name}"] = f"moments/{2 + 2 * index}"
        stored_names[f"adam_second_moments/{name}"] = f"moments/{3 + 2 * index}"
    return stored_names
