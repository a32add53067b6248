"""Planning, executing and summarizing training runs, for train.py and `train`."""
