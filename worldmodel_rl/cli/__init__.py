"""The `worldmodel-rl` command, with one module per subcommand."""
