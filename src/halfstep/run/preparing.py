"""The path that pickles of version 1 give for this class."""

from halfstep.stepping import Options as Options
