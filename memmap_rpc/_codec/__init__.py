"""Values to bytes and back, under the sharing rule.

`encode` turns a value into bytes, with its tensors and refs set aside. `pack` decides how each
tensor travels to one destination, and makes a `Message`. That arrives as a `Delivery`, whose `load`
gives the value back.
"""

from memmap_rpc._codec.code import is_interactive
from memmap_rpc._codec.entries import Encoded, Entry
from memmap_rpc._codec.far_files import boot_id
from memmap_rpc._codec.kinds import Reason
from memmap_rpc._codec.packing import CarrierNeededError, Message, pack
from memmap_rpc._codec.pickler import PLAIN, ByValue, Dialect, by_value, dumps
from memmap_rpc._codec.rule import DEFAULT_THRESHOLD, Policy, adopt_ahead, is_promised
from memmap_rpc._codec.unpacking import Delivery
from memmap_rpc._codec.values import decode, encode

__all__ = [
    "DEFAULT_THRESHOLD",
    "PLAIN",
    "ByValue",
    "CarrierNeededError",
    "Delivery",
    "Dialect",
    "Encoded",
    "Entry",
    "Message",
    "Policy",
    "Reason",
    "adopt_ahead",
    "boot_id",
    "by_value",
    "decode",
    "dumps",
    "encode",
    "is_interactive",
    "is_promised",
    "pack",
]
