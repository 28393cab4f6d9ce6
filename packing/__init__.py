"""What a pack is: layouts, the planner, shards and their manifest."""
