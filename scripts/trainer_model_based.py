"""Runs `worldmodel-rl train` under tensor2tensor's script name."""

import sys

from worldmodel_rl.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
