"""The automatic draft length, `block_size="auto"`, and the measurements that it rests on."""
