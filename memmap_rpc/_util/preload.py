"""What the fork server imports first: torch and tensordict, out of the garbage collector's sight.

Collections would take a quarter of the time of these imports. And each later one, in a worker,
would write to every object that they made, and so copy the pages that workers have in common.
"""

import gc

gc.disable()
try:
    import tensordict  # noqa: F401
    import torch  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
