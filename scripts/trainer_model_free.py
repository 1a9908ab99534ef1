"""Runs `worldmodel-rl train-model-free` under tensor2tensor's script name."""

import sys

from worldmodel_rl.cli.main import main

if __name__ == "__main__":
    main(["train-model-free", *sys.argv[1:]])
