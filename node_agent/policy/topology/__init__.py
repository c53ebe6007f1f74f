"""How the GPUs are linked, and which of them go best together."""
