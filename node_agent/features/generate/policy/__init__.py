"""Nova's configuration and flavors for an operator's choice of GPUs."""
