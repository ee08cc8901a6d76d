"""The path that pickles of version 1 give for this class."""

from halfstep.integrations.driver import Driver as Driver
