"""One module for each framework, driven the way that costs it least."""
