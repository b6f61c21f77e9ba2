"""One reader a kind of file. Each gives (source, target) pairs, with "" for a side that an example lacks."""
