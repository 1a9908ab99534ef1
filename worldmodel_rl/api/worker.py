"""`Worker`: runs a trained policy for a given number of steps or episodes."""

from typing import Any

from worldmodel_rl.config.evaluation_request import EvaluationRequest
from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.files import PathLike
from worldmodel_rl.core.random import make_host_generator
from worldmodel_rl.evaluation.evaluator import Evaluator
from worldmodel_rl.evaluation.result import Evaluation
from worldmodel_rl.runs.bundles import ModelBundle, PolicyBundle
from worldmodel_rl.runs.env_factory import EnvSource, to_env_factory
from worldmodel_rl.runs.resolve import apply_eval_overrides


class Worker:
    """Runs a stored run's last policy, and reports returns and throughput.

    It keeps its envs open between calls. Use it as a context manager, or call `close`.

    Args:
        output_dir: A run directory.
        env: A Gymnasium id, an env, or a function that returns a new env. Required if the run's settings
            do not name an env.
        simulated: Whether to run in the world model instead of the real env.
        **settings: The settings that `evaluate` accepts. `real_batch_size` is the number of envs.

    Raises:
        UserError: If a setting is invalid or cannot change after training, or the env has other spaces.
        MissingCheckpointError: If the run has no policy, or no world model when `simulated` is set.
    """

    def __init__(
        self, output_dir: PathLike, env: EnvSource = None, *, simulated: bool = False, **settings: Any
    ) -> None:
        factory = to_env_factory(env, settings)
        policy_bundle = PolicyBundle.load(output_dir, settings)
        hparams = apply_eval_overrides(
            policy_bundle.run_spec.hparams, None, settings, has_factory=bool(factory)
        )
        hparams = hparams.replace({"eval_batch_size": hparams.real_batch_size or 1})
        request = EvaluationRequest(mode="agent_simulated" if simulated else "agent_real")
        model_bundle = ModelBundle.load(output_dir, settings) if simulated else None
        self._evaluator = Evaluator(policy_bundle.with_hparams(hparams), factory, request, model_bundle)
        self._temperature = hparams.eval_sampling_temps[0]
        self._rng = make_host_generator(hparams.seed, "worker")

    def run(self, *, steps: int | None = None, episodes: int | None = None) -> Evaluation:
        """Runs the policy at the first of `eval_sampling_temps`.

        Args:
            steps: The total number of steps over all envs. Episodes continue from the previous call.
            episodes: The number of new, complete episodes.

        Returns:
            The returns, the step count and the throughput of this call.

        Raises:
            UserError: Unless exactly one of `steps` and `episodes` is given, as a positive integer.
        """
        count = episodes if steps is None else steps
        if (steps is None) == (episodes is None) or not (count and count > 0 and count == int(count)):
            raise UserError(
                f"Pass either steps or episodes, as a positive integer, got {steps=} and {episodes=}."
            )
        if steps is None:
            return self._evaluator.run_episodes(self._temperature, self._rng, int(count))
        return self._evaluator.run_steps(self._temperature, self._rng, int(count))

    def close(self) -> None:
        """Closes the envs."""
        self._evaluator.close()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
