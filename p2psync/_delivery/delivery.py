"""Earlier names."""

from p2psync._delivery.destinations import NewState
from p2psync._delivery.plan import Destination, blobs_in
from p2psync._delivery.plan import WritePlan as Plan
from p2psync._delivery.received import CPU, Received

__all__ = ["CPU", "Destination", "NewState", "Plan", "Received", "blobs_in"]
