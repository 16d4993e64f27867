"""Names that the labs copied by version 0.1.0 import. The code is in cases/tensor_memory.py."""
