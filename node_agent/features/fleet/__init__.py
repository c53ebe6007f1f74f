"""Plans drains and counts the fleet."""
