"""From what a caller asks for to requests for the engine, and from their output to a result."""
