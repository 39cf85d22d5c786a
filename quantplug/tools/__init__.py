"""The work behind the `quantplug` commands. The `cli` package parses their arguments and prints their results."""
