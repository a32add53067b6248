"""The code that runs in the script's subprocess."""
