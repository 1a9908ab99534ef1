"""The data from which a run's networks can be rebuilt without its env."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.spaces import Box

from worldmodel_rl.config import specs
from worldmodel_rl.config.confidential import redact_settings, restore_settings
from worldmodel_rl.config.hparams import HParams
from worldmodel_rl.config.stored_settings import decode_settings, encode_settings
from worldmodel_rl.core import columns, spaces
from worldmodel_rl.core.constraints import Constraints, parse_constraints
from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.core.files import read_json, write_json
from worldmodel_rl.datasets.dataset import TableSchema
from worldmodel_rl.envs.batched.preprocessing import FramePreprocessor, Preprocessor
from worldmodel_rl.models.registry import get_model_family
from worldmodel_rl.replay.buffer import Episode
from worldmodel_rl.runs import image_encodings as images
from worldmodel_rl.runs.migrations.settings import fill_missing_settings
from worldmodel_rl.runs.time_limits import infer_episode_limit
from worldmodel_rl.stats.run_files import RUN_SPEC_FILENAME

NETWORK_COMPONENTS = ("network", "actor_critic", "world_model")
SPACE_FIELDS = ("observation_space", "action_space")


def validate_component_keywords(keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `keywords`, and raises `UserError` if one is not in `NETWORK_COMPONENTS`."""
    if unknown_keywords := keywords.keys() - set(NETWORK_COMPONENTS):
        raise make_unknown_name_error("keyword", min(unknown_keywords), NETWORK_COMPONENTS)
    return keywords


class StageBoundary(NamedTuple):
    """The number of steps in the replay buffer and of completed epochs at the end of a stage."""

    steps: int
    epochs: int


class AddedLog(NamedTuple):
    """A log that was added to a finished run: the number of steps before it, its own, and its checksum."""

    start_step: int
    step_count: int
    digest: str


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """A run's settings and the properties of its real env. The field names are the keys of `run.json`.

    `runs.builders` creates the encoder, the model and the policy from it.

    Attributes:
        hparams: The settings.
        observation_space: The env's observation space, before preprocessing.
        action_space: The env's action space.
        episode_limit: The number of steps at which training episodes are truncated, if known.
        longest_episode: The length of the longest real episode so far, in steps.
        inferred_spaces: Whether the spaces were inferred from logged data because there was no env.
        logged_steps: The number of steps in the logged data, including `added_logs`.
        logged_digest: The checksum of the logged data that the run started with.
        stages: The end of each stage except the last. See `runs.schedule`.
        observation_names: The header of each observation column, if the data had headers.
        action_names: The header of each action column, if the data had headers.
        has_rewards: False if the run was trained on a log without rewards, which are then stored as 0.
        data_notes: Sentences on how the logged data was interpreted and changed.
        table_schema: How the logged data was read, if it is a table.
        added_logs: The logs that were added later, in order.
        is_limit_inferred: Whether `episode_limit` comes from episodes, not from the env or a setting.
        image_encodings: The encoding of each image in the observation, by path. None selects the default.
    """

    hparams: HParams
    observation_space: Space[Any]
    action_space: Space[Any]
    episode_limit: int | None = None
    longest_episode: int = 0
    inferred_spaces: bool = False
    logged_steps: int = 0
    logged_digest: str = ""
    stages: tuple[StageBoundary, ...] = ()
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    has_rewards: bool = True
    data_notes: tuple[str, ...] = ()
    table_schema: TableSchema | None = None
    added_logs: tuple[AddedLog, ...] = ()
    is_limit_inferred: bool = False
    image_encodings: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        spaces.validate_space(self.observation_space, "observation")
        spaces.validate_space(self.action_space, "action")
        if self.image_encodings is None:
            encodings = images.select_image_encodings(self.observation_space, self.hparams)
            object.__setattr__(self, "image_encodings", encodings)

    @property
    def uses_frames(self) -> bool:
        """Whether observations are preprocessed as image frames."""
        return bool(self.get_image_paths(images.FRAMES))

    def get_image_paths(self, encoding: str) -> list[str]:
        """Returns the paths of the observation's leaves that have `encoding`."""
        return [path for path, value in (self.image_encodings or {}).items() if value == encoding]

    @property
    def is_model_only(self) -> bool:
        """Whether the run only fits a model to a log, because there is no policy to train."""
        return not (self.hparams.num_real_env_frames or (self.has_rewards and self.hparams.ppo_epochs_num))

    @property
    def fits_log_once(self) -> bool:
        """Whether a log enters the replay buffer in one epoch, after which only the policy trains on it."""
        return bool(self.hparams.start_from_baseline)

    @property
    def policy_reads_frames(self) -> bool:
        """Whether the policy's features are stacked frames."""
        if self.hparams.model_free:
            return self.uses_frames
        return get_model_family(self.hparams.generative_model).policy_reads_frames

    @property
    def observation_column_names(self) -> list[str]:
        """The header, index or path of each observation column."""
        return list(self.observation_names) or columns.get_column_names(self.observation_space)

    @property
    def action_column_names(self) -> list[str]:
        """The header, index or path of each action column."""
        return list(self.action_names) or columns.get_column_names(self.action_space)

    @property
    def exogenous_columns(self) -> list[int]:
        """The indices of the observation columns that the setting `exogenous` names, in its order."""
        if self.hparams.exogenous is None:
            return []
        references = self.hparams.exogenous
        return columns.find_columns("exogenous", references, self.observation_space, self.observation_names)

    @functools.cached_property
    def constraints(self) -> Constraints | None:
        """The limits that the setting `constraints` gives, with their columns resolved."""
        return parse_constraints(self.hparams.constraints, self.observation_space, self.observation_names)

    @functools.cached_property
    def preprocessor(self) -> Preprocessor:
        """The stateless map from the env's observations to those that are stored, modeled and simulated."""
        if self.uses_frames:
            assert isinstance(self.observation_space, Box)
            return FramePreprocessor(self.observation_space, self.hparams)
        return Preprocessor(self.observation_space)

    def count_logged_steps(self, step_count: int) -> int:
        """Returns how many of the run's first `step_count` steps are logged and not real."""
        first_log_steps = self.logged_steps - sum(log.step_count for log in self.added_logs)
        added_steps = (min(max(0, step_count - log.start_step), log.step_count) for log in self.added_logs)
        return min(step_count, first_log_steps) + sum(added_steps)

    def is_logged_step(self, step_number: int) -> bool:
        """Returns whether the run's step `step_number`, counted from 1, is logged and not real."""
        return self.count_logged_steps(step_number) > self.count_logged_steps(step_number - 1)

    def with_episode_lengths(self, episodes: list[Episode], unfinished_length: int = 0) -> RunSpec:
        """Returns a copy with the maximum length of `episodes`, and the limit that `time_limits` infers."""
        longest_episode = max((episode.length for episode in episodes), default=0)
        run_spec = dataclasses.replace(self, longest_episode=longest_episode)
        if self.episode_limit and not self.is_limit_inferred:
            return run_spec
        episode_limit = infer_episode_limit(episodes, unfinished_length, self.episode_limit)
        return dataclasses.replace(run_spec, episode_limit=episode_limit, is_limit_inferred=True)

    def with_custom_components(self, overrides: Mapping[str, Any]) -> RunSpec:
        """Returns a copy whose custom networks are taken from `overrides`.

        The others become placeholders, so that opening a run never imports code that its files name.
        """
        components = {
            name: overrides.get(name, specs.make_placeholder(getattr(self.hparams, name)))
            for name in NETWORK_COMPONENTS
        }
        return dataclasses.replace(self, hparams=self.hparams.replace(components))

    def to_json(self, *, redact: bool = True) -> dict[str, Any]:
        """Returns the fields as JSON-serializable data. `redact` omits the values of users' keywords."""
        content = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        content |= {name: spaces.space_to_json(content[name]) for name in SPACE_FIELDS}
        settings = self.hparams.values()
        return content | {"hparams": encode_settings(redact_settings(settings) if redact else settings)}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> RunSpec:
        """Inverts `to_json`. A setting that `content` lacks takes the value that reproduces its run."""
        decoded: dict[str, Any] = {name: spaces.space_from_json(content[name]) for name in SPACE_FIELDS}
        decoded["hparams"] = HParams().replace(decode_settings(fill_missing_settings(content["hparams"])))
        decoded["stages"] = tuple(StageBoundary(*stage) for stage in content["stages"])
        decoded |= {
            name: tuple(content.get(name, ())) for name in ("observation_names", "action_names", "data_notes")
        }
        decoded["added_logs"] = tuple(AddedLog(*log) for log in content.get("added_logs", ()))
        if "image_encodings" not in content:
            hparams = decoded["hparams"]
            decoded["image_encodings"] = images.select_format_1_encodings(
                decoded["observation_space"], hparams
            )
            # Format 1 took the longest truncated episode for the limit.
            is_limit_reached = (content["episode_limit"] or 0) <= content["longest_episode"]
            decoded["is_limit_inferred"] = is_limit_reached and hparams.rl_env_max_episode_steps <= 0
        return cls(**{**content, **decoded})

    def save(self, path: Path) -> None:
        """Writes the JSON file `path`. Only `run.json` contains the values of users' keywords."""
        write_json(path, self.to_json(redact=path.name != RUN_SPEC_FILENAME))

    @classmethod
    def load(cls, path: Path) -> RunSpec:
        """Reads the JSON file `path`. Inside a run directory, redacted values are read from `run.json`."""
        content = read_json(path)
        if path.name != RUN_SPEC_FILENAME:
            with contextlib.suppress(UserError):  # A copy of `policy/` or `world_model/` has no `run.json`.
                run_content = read_json(path.absolute().parent.parent / RUN_SPEC_FILENAME)
                content["hparams"] = restore_settings(content["hparams"], run_content["hparams"])
        return cls.from_json(content)
