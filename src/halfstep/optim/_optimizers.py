"""The path that pickles of version 1 give for these classes."""

from halfstep.optim.optimizers import SGD as SGD
from halfstep.optim.optimizers import AdamW as AdamW
