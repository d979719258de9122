"""The commands, a file for each family. `treadle.cli.COMMANDS` says which is where."""
