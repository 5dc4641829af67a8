"""Python objects in a recipe. They are written to files, which the recipe then names like others.

So roles, resumes and uploads need no second way. Only the user's own processes read the pickles,
from a folder that nobody else can enter, and none travels on the bus.
"""
