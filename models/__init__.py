"""Plain modules and functions: trunks, heads, the memory bank, losses."""

from .bank import Bank, unit
from .trunks import TRUNKS, Trunk

__all__ = ["TRUNKS", "Bank", "Trunk", "unit"]
