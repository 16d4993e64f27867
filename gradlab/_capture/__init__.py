"""The only code that hooks torch. It writes a `Record` and judges nothing."""
