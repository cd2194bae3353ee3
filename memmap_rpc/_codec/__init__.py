"""Values to bytes and back, under the sharing rule.

`encode` turns a value into bytes, with its tensors and refs set aside. `pack` decides how each
tensor travels to one destination, and makes a `Message`. That arrives as a `Delivery`, whose `load`
gives the value back.
"""

from memmap_rpc._codec import devices
from memmap_rpc._codec.code import is_sent_whole
from memmap_rpc._codec.entries import Encoded, Entry
from memmap_rpc._codec.far_files import boot_id
from memmap_rpc._codec.kinds import Reason
from memmap_rpc._codec.loans import Loans, write_back
from memmap_rpc._codec.packing import CarrierNeededError, Message, pack
from memmap_rpc._codec.pickler import ByValue, Dialect, by_value, dumps
from memmap_rpc._codec.pieces import overlapping
from memmap_rpc._codec.rule import (
    DEFAULT_THRESHOLD,
    Policy,
    as_lent_part,
    is_promised,
    is_same_memory,
    prepare_parts,
)
from memmap_rpc._codec.unpacking import Delivery, expect_writes
from memmap_rpc._codec.values import decode, encode
