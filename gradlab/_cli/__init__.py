"""The `gradlab` command, one file a subcommand."""
