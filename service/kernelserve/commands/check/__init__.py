"""`kernelserve check`, which loads models with no server around them."""
