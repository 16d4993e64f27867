"""Memory accounting for the cases and labs."""
