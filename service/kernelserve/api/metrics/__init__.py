"""What the server counts about its calls."""
