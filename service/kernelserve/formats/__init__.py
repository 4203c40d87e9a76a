"""The forms that programs, models and tensors come in, and the way from them to a graph."""
