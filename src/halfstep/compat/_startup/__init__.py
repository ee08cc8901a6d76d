"""The folder that `halfstep run` puts on PYTHONPATH, for its `sitecustomize`."""
