"""A checked run, from its options to its report, for the commands, `%%gradlab` and pytest."""
