"""The part of apex.contrib that halfstep provides."""

from halfstep.compat.apex.contrib import xentropy

__all__ = ["xentropy"]
