"""Real servers on loopback. Each keeps its data and its port when it is restarted."""
