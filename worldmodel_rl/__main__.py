"""Entry point of `python -m worldmodel_rl`."""

from worldmodel_rl.cli.main import main

main()
