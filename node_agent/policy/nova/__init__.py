"""What Nova makes of its configuration on this hardware."""
