"""From a bound request to its plan, and from a plan's run to a result."""
