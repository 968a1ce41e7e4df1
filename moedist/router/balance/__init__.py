"""Load balancing: the auxiliary losses, the experts' capacity, and the counts behind the bias and the statistics."""
