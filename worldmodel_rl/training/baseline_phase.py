"""The part of an epoch that concerns the baseline: cloning it, and comparing the learned policy with it."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.evaluation.policy_comparison import PolicyComparator, PolicyComparison
from worldmodel_rl.learners.behavior_cloning import BehaviorCloner
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.policies.host_controller import HostController
from worldmodel_rl.runs.bundles import PolicyBundle
from worldmodel_rl.stats.metrics import Metrics, add_prefix, record_duration


class BaselinePhase(tf.Module):
    """Keeps the policy's clone of the baseline up to date, and decides which of the two takes real steps."""

    def __init__(self, policy_bundle: PolicyBundle, model: WorldModel, experience: Experience) -> None:
        assert policy_bundle.policy.baseline
        self._baseline = policy_bundle.policy.baseline
        self._run_spec = policy_bundle.run_spec
        self._experience = experience
        hparams = self._run_spec.hparams
        controller = None
        if hparams.baseline_policy is not None:
            controller = HostController(
                "baseline_policy", hparams.baseline_policy, self._run_spec.action_space
            )
        rng = make_host_generator(hparams.seed, "clone")
        self.cloner = BehaviorCloner(self._baseline, policy_bundle.encoder, controller, rng)
        self._comparator = PolicyComparator(policy_bundle, model)

    def update_clone(self, rng: np.random.Generator) -> Metrics:
        """Fits the clone to all steps so far."""
        metrics = Metrics()
        with record_duration(metrics, "baseline_clone"):
            metrics |= add_prefix("baseline", self.cloner.train(self._experience, rng))
        return metrics

    def update_control(self, rng: np.random.Generator) -> Metrics:
        """Gives the next epoch's real steps to the learned policy only if it is shown to be better."""
        hparams = self._run_spec.hparams
        if hparams.baseline_policy is None or not hparams.num_real_env_frames:
            return {}
        metrics = Metrics()
        with record_duration(metrics, "policy_comparison"):
            comparison = self.compare_policies(rng)
        self._baseline.is_policy_in_control.assign(comparison.verdict == "better")
        return metrics | {
            "baseline/return_difference": comparison.policy_return - comparison.baseline_return,
            "baseline/policy_in_control": float(comparison.verdict == "better"),
        }

    def compare_policies(self, rng: np.random.Generator) -> PolicyComparison:
        """Compares the current policy with the baseline in the current model."""
        episode_limit = self._run_spec.with_episode_lengths(self._experience.replay.episodes).episode_limit
        return self._comparator.compare(self._experience, episode_limit, rng)
