"""Chooses the cards to reshape, so that enough of each wanted type is free."""
