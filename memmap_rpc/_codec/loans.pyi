from memmap_rpc._codec.borrowing import Change
from memmap_rpc._codec.merging import Merger

class Loan(Merger): ...

class Loans:
    is_out: bool
    def end(self, is_answered: bool) -> None: ...

def write_back(changes: list[Change]) -> str | None: ...
