"""The `gradlab` command and its subcommands."""
