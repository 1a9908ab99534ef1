"""Type aliases for the generic Gymnasium classes, with unconstrained spaces."""

from typing import Any

import gymnasium

Env = gymnasium.Env[Any, Any]
Wrapper = gymnasium.Wrapper[Any, Any, Any, Any]
