"""The public functions and classes, which join capture, rules and views."""
