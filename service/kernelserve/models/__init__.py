"""Models: what they are, how a call is bound to one, and which are served."""
