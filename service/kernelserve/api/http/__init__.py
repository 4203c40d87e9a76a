"""What every route needs of HTTP: access, bodies, their encoding, and dispatch."""
