"""Runs `worldmodel-rl play` under tensor2tensor's script name."""

import sys

from worldmodel_rl.cli.main import main

if __name__ == "__main__":
    main(["play", *sys.argv[1:]])
