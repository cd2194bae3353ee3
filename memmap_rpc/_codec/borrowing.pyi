from typing import TypeAlias

import torch

# A loan's id and a range of its bytes. For a sent one, also those bytes and their old digests.
Change: TypeAlias = tuple[int, int, int, torch.Tensor | None, bytes | None]

class Borrowed: ...
