"""Works out events, and what they say about a card and its slot."""
