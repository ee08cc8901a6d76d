"""Loss scaling."""

from halfstep.scaling.scaler import LossScaler

__all__ = ["LossScaler"]
