"""Finding a corpus on disk, downloading the standard ones, and generating the toy one."""
