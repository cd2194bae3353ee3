"""What stands behind `memmap_rpc.rpc`: a group of runtimes, with torch's API on top."""
