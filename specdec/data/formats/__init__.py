"""One reader a kind of file. Each gives sources and their references, with "" for a side that an example lacks."""
