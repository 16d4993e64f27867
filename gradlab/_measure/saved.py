from gradlab._cases.tensor_memory import label, saved_bytes

__all__ = ["label", "saved_bytes"]
