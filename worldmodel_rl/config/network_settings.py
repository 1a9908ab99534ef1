"""Settings of the world model and of the policy network."""

import dataclasses

from worldmodel_rl.config.setting import define_setting

LATENT_GROUP_BITS = 8  # The discrete latent is predicted in groups of this many bits.

_ACTIVATIONS = ("silu", "relu", "leaky_relu", "elu", "selu", "gelu", "mish", "tanh", "sigmoid", "softplus")
_INITIALIZERS = (
    "default",
    "orthogonal",
    *(
        f"{scheme}_{distribution}"
        for scheme in ("glorot", "he", "lecun")
        for distribution in ("normal", "uniform")
    ),
)


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """Settings of the world model and its training, with the prefix `model_`."""

    train_steps: int = define_setting(
        800,
        "Model updates per epoch; scaled up for few object slots, and for a long log without a policy.",
        "updates",
        maximum=1e8,
    )
    batch_size: int = define_setting(128, "Minibatch size of each ensemble member.", "real steps", 1, 16384)
    learning_rate: float = define_setting(5e-3, "Learning rate at the start of each epoch.", maximum=1)
    weight_decay: float = define_setting(
        0.01, "Decoupled weight decay.", "per unit of learning rate", maximum=100
    )
    ensemble_size: int = define_setting(
        4, "Size of the model ensemble.", "members", 1, 32, defines_architecture=True
    )
    hidden_size: int = define_setting(
        64, "Width of the model's hidden layers.", "units", 1, 4096, defines_architecture=True
    )
    num_layers: int = define_setting(
        3, "Number of hidden layers of the model.", "layers", 1, 16, defines_architecture=True
    )
    activation: str = define_setting(
        "silu", "Activation of the vector model's layers.", choices=_ACTIVATIONS, defines_architecture=True
    )
    initialiser: str = define_setting(
        "default", "Initializer of the model's hidden kernels.", choices=_INITIALIZERS
    )
    memory: bool = define_setting(
        False,
        "Vector model: add exponential moving averages of the episode's history to the state.",
        defines_architecture=True,
    )
    history_length: int | None = define_setting(
        None,
        "Vector model: past observations and actions in the state; auto selects it from held-out data.",
        "steps",
        maximum=256,
    )
    max_dense_skip_width: int = define_setting(
        256,
        "Vector model: widest observation with a dense skip connection; a wider one has a diagonal one. "
        "0 is unlimited.",
        "features",
        maximum=1e8,
    )
    picture_components: int = define_setting(
        32,
        "Principal components that encode an image inside a nested space.",
        "",
        1,
        512,
        defines_architecture=True,
    )
    num_modes: int = define_setting(
        4,
        "Mixture components of the next-state distribution.",
        "components",
        1,
        32,
        defines_architecture=True,
    )
    num_slots: int = define_setting(
        16, "Maximum number of tracked objects per frame.", "objects", 2, 128, defines_architecture=True
    )
    holdout_share: float = define_setting(
        0.1, "Real steps that each ensemble member holds out for validation.", "fraction", maximum=0.5
    )
    holdout_block_length: int = define_setting(
        32, "Length of the blocks of consecutive steps that are held out.", "steps", 1, 4096
    )
    priority_share: float = define_setting(
        0.0, "Part of each minibatch that is sampled by loss instead of uniformly.", "fraction", maximum=1
    )
    xla: bool = define_setting(
        True, "Compile the model with XLA, which slows startup and speeds up each step."
    )

    num_compress_steps: int = define_setting(
        6, "Pixel models: number of 2x downsampling layers.", "layers", 1, 8, defines_architecture=True
    )
    filter_double_steps: int = define_setting(
        2,
        "Pixel models: downsampling layers that double the channel count.",
        "layers",
        maximum=8,
        defines_architecture=True,
    )
    pixel_loss: str = define_setting(
        "softmax", "Pixel models: per-pixel loss.", choices=("softmax", "l2"), defines_architecture=True
    )
    loss_cutoff: float | None = define_setting(
        None,
        "Pixel models: a per-pixel loss below this has no gradient; auto is 0.03 for softmax and 10 for l2.",
        "nats, or squared intensity levels",
    )
    latent_bits: int = define_setting(
        128,
        "Pixel models: size of the discrete latent of each step.",
        "bits",
        LATENT_GROUP_BITS,
        1024,
        defines_architecture=True,
    )
    latent_state_size: int = define_setting(
        128,
        "Pixel models: width of the LSTM that predicts the latent.",
        "units",
        1,
        4096,
        defines_architecture=True,
    )
    sequence_length: int = define_setting(
        1, "Pixel models: consecutive frames predicted in each training sequence.", "steps", 1, 64
    )
    scheduled_sampling_share: float = define_setting(
        1.0,
        "Pixel models: maximum probability of feeding back a predicted frame in training.",
        "probability",
        maximum=1,
    )
    scheduled_sampling_steps: int = define_setting(
        40_000,
        "Pixel models: that probability grows by the inverse of this value per update.",
        "updates",
        1,
        1e9,
    )
    input_noise: float = define_setting(
        0.0, "Pixel models: input pixels dropped in training.", "fraction", maximum=1
    )


@dataclasses.dataclass(frozen=True)
class PolicySettings:
    """Settings of the actor-critic network, with the prefix `policy_`."""

    hidden_size: int = define_setting(64, "Width of the policy's hidden layers.", "units", 1, 4096)
    num_layers: int = define_setting(2, "Number of hidden layers of the policy.", "layers", 1, 16)
    activation: str = define_setting("silu", "Activation of the policy's dense layers.", choices=_ACTIVATIONS)
    initialiser: str = define_setting(
        "default", "Initializer of the policy's hidden kernels.", choices=_INITIALIZERS
    )
    memory_size: int = define_setting(
        0,
        "Width of an LSTM whose input includes the last action and reward; 0 disables it.",
        "units",
        maximum=4096,
    )
    shared_torso: bool = define_setting(False, "Share the hidden layers between the action and value heads.")
    conv_channels: tuple[int, ...] = define_setting(
        (16, 32, 32), "Output channels of each convolution over frames.", "", 1, 4096
    )
    conv_sides: tuple[int, ...] = define_setting(
        (8, 4, 4), "Kernel size of each convolution.", "pixels", 1, 32
    )
    conv_strides: tuple[int, ...] = define_setting(
        (4, 2, 2), "Stride of each convolution; reduced for small frames.", "pixels", 1, 32
    )
