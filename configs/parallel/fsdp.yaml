# Each rank holds its share of the experts, and FSDP2 shards everything else.
fsdp: true
