"""Watches torch, and writes a `Record`. It judges nothing."""

# `gradlab check` starts its watch inside `import torch`, when no module here may be half imported.
import torch  # noqa: F401
