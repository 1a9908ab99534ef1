"""Identifies the env behind any wrappers, adapters and subprocess."""

from typing import Any

from worldmodel_rl.envs.gym.legacy import FromLegacy
from worldmodel_rl.envs.gym.petting_zoo import FromPettingZoo
from worldmodel_rl.envs.gym.subprocess_env import SubprocessEnv
from worldmodel_rl.envs.gym.types import Env


def identify_env(env: Env) -> dict[str, str | None]:
    """Returns the class name and the registered id of the innermost env of `env`."""
    base_env: Any = env.unwrapped
    if isinstance(base_env, SubprocessEnv):
        return dict(base_env.apply_function(identify_env))
    if isinstance(base_env, FromLegacy | FromPettingZoo):
        adapted_env = vars(base_env)["_env"]
        base_env = getattr(adapted_env, "unwrapped", adapted_env)
    env_id = getattr(getattr(base_env, "spec", None), "id", None)
    return {"class": type(base_env).__name__, "id": env_id if isinstance(env_id, str) else None}
