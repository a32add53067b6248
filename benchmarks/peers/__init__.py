"""Scripts that a user of each peer would write. They import nothing from this project.

Each takes an environment id and settings as JSON, and prints its timings as JSON.
"""
