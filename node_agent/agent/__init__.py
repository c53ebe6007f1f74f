"""What a person or the service asks for."""
