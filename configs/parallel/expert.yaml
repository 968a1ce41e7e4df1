# Each rank holds its share of the experts and a copy of everything else: the defaults of ParallelSettings.
