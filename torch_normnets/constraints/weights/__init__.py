"""Which weights, their units and groups, their shards and their precision."""
