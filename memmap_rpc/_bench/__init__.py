"""The speed harness behind `memmap-rpc bench`."""
