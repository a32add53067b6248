"""The run directory: its files, their formats, and the recorder. Nothing in it is unpickled."""
