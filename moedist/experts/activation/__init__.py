"""The activation between an expert's two GEMMs, and its backward."""
