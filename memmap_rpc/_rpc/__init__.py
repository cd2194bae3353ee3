"""What stands behind `memmap_rpc.rpc`: a group of runtimes, with torch's API on top.

Only the command imports `memmap_rpc.rpc` itself, so its presence in `sys.modules` says that
the program uses it.
"""
