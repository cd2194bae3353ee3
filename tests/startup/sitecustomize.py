"""Collecting garbage takes 40% of the time of a program that only imports torch and exits."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
