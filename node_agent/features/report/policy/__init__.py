"""Works out the report's sections from the fleet's objects."""
