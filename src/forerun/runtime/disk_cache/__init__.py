"""KV caches of prefixes on the disk, for later processes."""
