"""A checked run, from its options to its report, for `gradlab check` and `%%gradlab`."""
