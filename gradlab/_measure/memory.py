from gradlab._cases.tensor_memory import Meter, tensor_bytes

__all__ = ["Meter", "tensor_bytes"]
