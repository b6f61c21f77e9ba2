"""Running one task on several ranks: a process for each device, on one node or many."""
