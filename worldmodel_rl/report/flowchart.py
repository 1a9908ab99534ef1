"""The data flow of a run's training pipeline, derived from its settings."""

import re
from typing import Any, NamedTuple

from worldmodel_rl.core import multi_agent, spaces
from worldmodel_rl.report.stored_run import StoredRun

_MAX_VALUE_LENGTH = 90


class Node(NamedTuple):
    """A pipeline component. `successors` are the names of the nodes that consume its output."""

    name: str
    details: list[str]
    successors: list[str]


def build_nodes(run: StoredRun) -> list[Node]:
    """Returns the pipeline components of `run` in data flow order."""
    settings = run.settings
    logged_steps = run.description["logged_steps"]
    real_steps = settings["num_real_env_frames"]
    is_model_based = not settings["model_free"]
    learner = settings["base_algo"].upper()
    observation_space = spaces.space_from_json(run.description["observation_space"])
    action_space = spaces.space_from_json(run.description["action_space"])

    def format_settings(*names: str) -> list[str]:
        return [f"{name}: {_format_value(settings[name])}" for name in names if settings[name]]

    nodes = []
    policy_successors = []
    if logged_steps:
        nodes.append(Node("Logged data", [f"{logged_steps:,} steps"], ["Replay buffer"]))
    if real_steps:
        env_details = [
            settings["game"] or settings["rl_env_name"] or "passed as a callable",
            f"{real_steps:,} steps",
            f"observations: {_format_value(observation_space)}",
            f"actions: {_format_value(action_space)}",
            *format_settings("wrappers", "num_actors"),
        ]
        env_successors = ["Replay buffer"]
        if not is_model_based or settings["learn_from_real_steps"]:
            env_successors.append(learner)
        nodes.append(Node("Real env", env_details, env_successors))
        policy_successors.append("Real env")
    nodes.append(Node("Replay buffer", ["all steps, on disk"], ["World model"] if is_model_based else []))
    if is_model_based:
        model_details = format_settings("world_model") or [settings["generative_model"]]
        simulator_details = [
            f"{settings['simulated_batch_size']} envs",
            f"horizon {settings['simulated_rollout_length']}",
        ]
        nodes.append(Node("World model", model_details, ["Simulator"]))
        if run.is_model_only:
            return [*nodes, Node("Simulator", [], [])]
        nodes.append(Node("Simulator", simulator_details, [learner]))
        policy_successors.append("Simulator")
    policy_details = [
        f"{settings['policy_num_layers']} layers of {settings['policy_hidden_size']} units",
        *format_settings("network", "actor_critic", "policy_memory_size"),
    ]
    if multi_agent.is_multi_agent(observation_space):
        policy_details += format_settings("policies")
    nodes.append(Node(learner, [f"{settings['epochs']} epochs"], ["Policy"]))
    nodes.append(Node("Policy", policy_details, policy_successors))
    return nodes


def format_mermaid(nodes: list[Node]) -> str:
    """Returns `nodes` as the source of a Mermaid flowchart."""
    node_ids = {node.name: f"node{i}" for i, node in enumerate(nodes)}
    lines = ["flowchart LR"]
    for node in nodes:
        label = "<br>".join(map(_escape_mermaid, (node.name, *node.details)))
        lines.append(f'    {node_ids[node.name]}["{label}"]')
    lines += [f"    {node_ids[node.name]} --> {node_ids[name]}" for node in nodes for name in node.successors]
    return "\n".join(lines)


def _escape_mermaid(text: str) -> str:
    """Replaces each character that Mermaid could parse as syntax with its entity code."""
    return re.sub(r"[^\w ,.:/-]", lambda match: f"#{ord(match[0])};", text)


def _format_value(value: Any) -> str:
    if isinstance(value, spaces.Box):
        return f"Box{value.shape}"
    text = " ".join(str(value).split())
    return text if len(text) <= _MAX_VALUE_LENGTH else text[: _MAX_VALUE_LENGTH - 1] + "…"
