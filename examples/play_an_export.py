"""Runs the exported agent in the exported simulator, using only TensorFlow.

worldmodel-rl export --output_dir=runs/cartpole --export_dir=exports/cartpole
python examples/play_an_export.py exports/cartpole
"""

import sys

import tensorflow as tf


def main(directory: str) -> float:
    """Returns the total reward of one simulated episode of at most 500 steps."""
    agent = tf.saved_model.load(f"{directory}/agent")
    simulator = tf.saved_model.load(f"{directory}/simulator")
    outputs = simulator.signatures["reset"](seed=tf.constant(0, tf.uint64))
    policy = agent.signatures["serving_default"]
    state_spec = policy.structured_input_signature[1].get("state")
    # A stateful agent starts an episode from a state of zeros.
    inputs = {"state": tf.zeros([1, state_spec.shape[1]], tf.float64), "reward": [0.0]} if state_spec else {}
    episode_return = 0.0
    for step in range(1, 501):
        decision = policy(observation=outputs["observation"], **inputs)
        outputs = simulator.signatures["step"](
            state=outputs["state"], action=decision["action"], seed=tf.constant(step, tf.uint64)
        )
        if state_spec:
            inputs = {"state": decision["state"], "reward": outputs["reward"]}
        episode_return += float(outputs["reward"][0])
        if outputs["terminated"][0]:
            break
    return episode_return


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
