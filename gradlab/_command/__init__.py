"""What all commands share: the argument parser, errors with exit codes, and output files."""
