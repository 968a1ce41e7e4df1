"""A checkpoint's folder: finding it, reading its tensors in any format, and replacing it safely."""
