"""A world model as a batch env."""

import numpy as np
import tensorflow as tf

from worldmodel_rl.core import nests, random
from worldmodel_rl.core.nests import Nest
from worldmodel_rl.envs.batched.batch_env import BatchEnv, StepResult
from worldmodel_rl.models.encoder import Encoder
from worldmodel_rl.models.experience import Experience
from worldmodel_rl.models.world_model import WorldModel
from worldmodel_rl.replay.reward_gaps import subsample_reward_gaps

_STATE_BUDGET_BYTES = 16384  # If a state is larger than this, the pool holds proportionally fewer.


class StartStatePool(tf.Module):
    """Real states from which simulated episodes start.

    `states` holds `INITIAL_STATE_COUNT` initial states of episodes, followed by at most `max_random_starts`
    states from any step.
    """

    INITIAL_STATE_COUNT = 256

    def __init__(self, encoder: Encoder, max_random_starts: int) -> None:
        state_bytes = sum(np.asarray(leaf).nbytes for leaf in tf.nest.flatten(encoder.initial_state(1)))
        count_within_budget = max_random_starts * _STATE_BUDGET_BYTES // state_bytes
        self._random_start_count = min(max_random_starts, max(self.INITIAL_STATE_COUNT, count_within_budget))
        pool_size = self.INITIAL_STATE_COUNT + self._random_start_count
        self.states = nests.make_variables(encoder.initial_state(pool_size))

    def refill(self, model: WorldModel, experience: Experience, rng: np.random.Generator) -> None:
        """Resamples `states` for `model`. The last state of an episode is never sampled."""
        replay = experience.replay
        initial_indices = rng.choice(np.flatnonzero(replay["first"]), self.INITIAL_STATE_COUNT)
        step_indices = rng.choice(subsample_reward_gaps(replay), self._random_start_count)
        indices = np.concatenate([initial_indices, replay["previous"][step_indices]])
        nests.assign_variables(self.states, model.prepare_start_states(experience.get_states(indices), rng))

    def sample(self, seed: random.Seed, use_initial_state: np.ndarray) -> Nest:
        """Samples a batch of states, which are initial states where `use_initial_state` [batch] is true."""
        offsets = np.where(use_initial_state, 0, self.INITIAL_STATE_COUNT).astype(np.int32)
        counts = np.where(use_initial_state, self.INITIAL_STATE_COUNT, self._random_start_count)
        indices = offsets + random.integers(seed, use_initial_state.shape, counts.astype(np.int32))
        return nests.gather_variables(self.states, indices)


class SimulatedBatchEnv(BatchEnv):
    """A batch env whose state and observation are the model's state, so that no frame has to be decoded.

    Rewards are in the real env's units. It never truncates; wrap it in a `TimeLimit` to set the horizon.

    Args:
        model: The dynamics.
        start_pool: The states that `reset` samples.
        batch_size: The number of envs.
        random_starts: Whether episodes start at any real step, instead of at a real episode's first state.
        first_at_episode_start: Whether env 0 always starts at a real episode's first state.
        conservative: Whether to step with `predict_conservatively`, as policy training and planning do.
    """

    def __init__(
        self,
        model: WorldModel,
        start_pool: StartStatePool,
        batch_size: int,
        *,
        random_starts: bool = True,
        first_at_episode_start: bool = False,
        conservative: bool = False,
    ) -> None:
        self.batch_size = batch_size
        self.action_space = model.encoder.actions.space
        self.use_xla = model.use_xla
        self._model = model
        self._predict = model.predict_conservatively if conservative else model.predict
        self._start_pool = start_pool
        self._use_initial_state = np.full(batch_size, not random_starts)
        self._use_initial_state[0] |= first_at_episode_start

    def initial_state(self) -> Nest:
        return self._model.encoder.initial_state(self.batch_size)

    def reset(self, state: Nest, mask: tf.Tensor, seed: random.Seed) -> Nest:
        return nests.where(mask, self._start_pool.sample(seed, self._use_initial_state), state)

    def step(self, state: Nest, action: Nest, seed: random.Seed) -> tuple[Nest, StepResult]:
        state, reward, terminated, life_lost = self._predict(state, action, seed)
        return state, StepResult(reward, terminated, tf.zeros_like(terminated), {"life_lost": life_lost})

    def observe(self, state: Nest) -> Nest:
        return state

    def observe_unwrapped(self, state: Nest) -> Nest:
        return self._model.decode(state)
