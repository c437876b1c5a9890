"""Plain modules and functions: trunks, heads, the memory bank, losses."""

from .bank import Bank, unit
from .trunk import Trunk, UnknownTrunk
from .trunks import TRUNKS, make_trunk

__all__ = ["TRUNKS", "Bank", "Trunk", "UnknownTrunk", "make_trunk", "unit"]
