"""The adapter that `enable` puts under torch.distributed.rpc. Import it only if torch has that."""
