"""What all other packages build on: running kernels and stages, checking arguments, and working with torch."""
