"""What is done to a graph once, whatever its sizes."""
