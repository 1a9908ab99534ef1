"""Learn a simulator of an expensive environment from few real steps, and train a policy inside it.

Public names are imported lazily, so importing the package does not import TensorFlow. Progress output goes
through the logger `worldmodel_rl`: set its level to `logging.WARNING` to silence it.
"""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

from worldmodel_rl.core.errors import UserError
from worldmodel_rl.core.events import Event, Statistic
from worldmodel_rl.core.log_handler import install_default_handler
from worldmodel_rl.core.tf_import import import_tensorflow

if TYPE_CHECKING:
    from worldmodel_rl.api.collection import collect
    from worldmodel_rl.api.evaluation import evaluate
    from worldmodel_rl.api.online import OnlineLearner
    from worldmodel_rl.api.run import Run, open_run, train
    from worldmodel_rl.api.sweeps import sweep
    from worldmodel_rl.api.worker import Worker
    from worldmodel_rl.deploy.agent import load_agent
    from worldmodel_rl.deploy.export import export
    from worldmodel_rl.deploy.forecast import Forecast
    from worldmodel_rl.deploy.gym_env import SimulatedBatchGymEnv, SimulatedGymEnv
    from worldmodel_rl.deploy.legacy_gym import LegacySimulatedBatchGymEnv as LegacySimulatedBatchGymEnv
    from worldmodel_rl.deploy.legacy_gym import LegacySimulatedGymEnv as LegacySimulatedGymEnv
    from worldmodel_rl.report.page import write_report

__all__ = [
    "Event",
    "Forecast",
    "OnlineLearner",
    "Run",
    "SimulatedBatchGymEnv",
    "SimulatedGymEnv",
    "Statistic",
    "UserError",
    "Worker",
    "collect",
    "evaluate",
    "export",
    "load_agent",
    "open_run",
    "sweep",
    "train",
    "write_report",
]

_LAZY_MODULES = {
    "Forecast": "deploy.forecast",
    "LegacySimulatedBatchGymEnv": "deploy.legacy_gym",
    "LegacySimulatedGymEnv": "deploy.legacy_gym",
    "OnlineLearner": "api.online",
    "Run": "api.run",
    "SimulatedBatchGymEnv": "deploy.gym_env",
    "SimulatedGymEnv": "deploy.gym_env",
    "Worker": "api.worker",
    "collect": "api.collection",
    "evaluate": "api.evaluation",
    "export": "deploy.export",
    "load_agent": "deploy.agent",
    "open_run": "api.run",
    "sweep": "api.sweeps",
    "train": "api.run",
    "write_report": "report.page",
}
_TENSORFLOW_FREE_NAMES = ("sweep", "write_report")


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _TENSORFLOW_FREE_NAMES:
        import_tensorflow()
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def _make_vector_env(num_envs: int = 1, **options: Any) -> Any:
    return __getattr__("SimulatedBatchGymEnv")(batch_size=num_envs, **options)


install_default_handler()
gymnasium.register("WorldModel-v0", f"{__name__}:SimulatedGymEnv", vector_entry_point=_make_vector_env)
